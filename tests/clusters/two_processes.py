"""One of two processes with two devices each. `test_clusters.py` starts both."""

import gc
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rjax.inputs.rows import checked_covariates
from rjax.inputs.sequences import Layout
from tests.clusters import jobs


def routing(mesh, wanted):
    x, h, y, weights, position = jobs.spread(jobs.data(), mesh, "rows")
    assert not h.is_fully_addressable
    jobs.assert_same_gradient(jobs.gradient(x, h, weights), wanted["gradient"])
    for shard in checked_covariates(position, Layout(None, None, (jobs.ROWS,), jobs.ROWS), h.dtype)[
        0
    ].addressable_shards:
        assert_array_equal(shard.data, np.eye(4)[jobs.data()[4]][shard.index])

    broken = jobs.data()[1]
    broken[[13_001, 16_000], 5] = np.nan
    with pytest.raises(ValueError, match=r"h has NaN or infinity in row 13001$"):
        jobs.route(x, *jobs.spread([broken], mesh, "rows"), y, weights, position)


def training(mesh, wanted, folder):
    from rjax.models import load_run
    from tests.models.test_training import build

    jobs.train(mesh=mesh, directory=folder / "run", steps=10)
    logs = []
    resumed = jobs.train(mesh=mesh, directory=folder / "run", progress=logs.append)
    assert [log.step for log in logs] == [20]
    jobs.assert_same_training(resumed, wanted["train"])
    if jax.process_index() == 1:  # reading does not wait for the other process
        assert load_run(folder / "run", build).checkpoints == [0, 10, 20]

    unshared = folder / ("run", "elsewhere")[jax.process_index()]
    with pytest.raises(ValueError, match=r"at different steps, \[0, 20\]"):
        jobs.train(mesh=mesh, directory=unshared)
    with pytest.raises(ValueError, match="needs a mesh with devices of each"):
        jobs.train(directory=unshared)


if __name__ == "__main__":
    gc.set_threshold(200_000, 20, 100)  # tracing makes millions of small objects
    address, number, folder = sys.argv[1:]
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(number),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    every_device = jax.make_mesh((4,), ("rows",))
    routing(every_device, jobs.expected())
    training(every_device, jobs.expected(), Path(folder))
