import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from rjax.models import MLP, load_run, load_settings, train


def build(rngs):
    return nnx.Sequential(
        nnx.Linear(2, 4, rngs=rngs),
        nnx.BatchNorm(4, rngs=rngs),
        nnx.Dropout(0.2, rngs=rngs),
        nnx.Linear(4, 1, rngs=rngs),
    )


def line(rngs):
    return MLP(2, 1, widths=(), rngs=rngs)


def sample(key):
    x = jax.random.normal(key, (16, 2))
    return x, x[:, :1] - 2 * x[:, 1:]


def loss(model, batch):
    error = model(batch[0]) - batch[1]
    return (error**2).mean(), {"bias": error.mean()}


def fit(build=build, **options):
    defaults = {"optimizer": optax.adam(0.05), "steps": 60, "log_every": 10, "seeds": (3, 4)}
    return train(build, sample, loss, **defaults | options)


def leaves(model):
    return jax.tree.leaves(nnx.state(model, (nnx.Param, nnx.BatchStat)))


def test_it_learns_logs_and_keeps_checkpoints():
    logs = []
    run = fit(
        line,
        steps=205,
        checkpoint_every=100,
        optimum=0,
        evaluate=lambda model: {"slope": model.logits.kernel[1, 0]},
        progress=logs.append,
    )
    for seed in (3, 4):
        assert_allclose(run.at(seed=seed).logits.kernel[:, 0], [1, -2], atol=0.01)
        assert_array_equal(leaves(run.at(0, seed=seed))[1], leaves(line(nnx.Rngs(seed)))[1])
    assert run.checkpoints == [0, 100, 200, 205]
    assert run.steps.tolist() == [log.step for log in logs] == [*range(10, 201, 10), 205]
    assert {name: log.shape for name, log in run.history.items()} == dict.fromkeys(
        ["loss", "bias", "slope"], (2, 21)
    )
    assert "(optimum 0)" in str(logs[-1])


def test_a_seed_trains_the_same_alone_and_in_other_chunks():
    together = fit(optimizer=optax.sgd(0.05))
    alone = fit(optimizer=optax.sgd(0.05), seeds=[4], log_every=30)
    for ours, theirs in zip(leaves(together.at(seed=4)), leaves(alone.model), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)
    assert np.abs(alone.model.layers[1].mean[...]).max() > 0


def test_until_ends_a_run_with_a_checkpoint_and_it_stays_ended(tmp_path):
    logs = []
    for _ in range(2):
        options = {"until": lambda log: log.metrics["loss"].max() < 0.05, "progress": logs.append}
        run = fit(line, steps=1000, directory=tmp_path, **options)
        worst = run.history["loss"].max(0)
        assert worst[-1] < 0.05 <= worst[:-1].min()
        assert run.checkpoints == [0, 10 * len(logs)]


@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
def test_a_model_that_sows():
    class Sower(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return super().__call__(x)

    assert fit(lambda rngs: Sower(2, 1, rngs=rngs), seeds=[0]).history["loss"][0, -1] < 0.1


KILLED = """
import os, signal, sys
from tests.models.test_training import fit
def die(log):
    if log.step == 30:
        os.kill(os.getpid(), signal.SIGKILL)
fit(directory=sys.argv[1], checkpoint_every=20, settings={"rate": 0.05}, progress=die)
"""


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    root = Path(__file__).parents[2]
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=root, check=False)
    assert killed.returncode == -signal.SIGKILL
    (tmp_path / "step_40.orbax-checkpoint-tmp").mkdir()  # as a kill during a save leaves
    (tmp_path / "step_40.orbax-checkpoint-tmp" / "part").write_text("half")
    assert load_run(tmp_path, build).checkpoints == [0, 20]

    logs, options = [], {"directory": tmp_path, "checkpoint_every": 20, "settings": {"rate": 0.05}}
    resumed, unbroken = fit(progress=logs.append, **options), fit()
    assert logs[0].step == 30
    for run in (resumed, load_run(tmp_path, build), fit(**options)):
        assert_array_equal(run.history["loss"], unbroken.history["loss"])
        for ours, theirs in zip(leaves(run.at(seed=4)), leaves(unbroken.at(seed=4)), strict=True):
            assert_array_equal(ours, theirs)
    assert load_settings(tmp_path) == {"rate": 0.05}

    for change, message in [
        ({"settings": {"rate": 0.1}}, "with rate 0.05, not 0.1"),
        ({"seeds": [3]}, r"with seeds \[3, 4\]"),
        ({"build": line}, "another model"),
        ({"optimizer": optax.sgd(0.1)}, "another model or optimiser"),
        ({"steps": 20}, "beyond steps=20"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(**options | change)
    (tmp_path / "step_60" / "arrays" / "_METADATA").write_text("{")
    with pytest.raises(ValueError, match=r"cannot read .*step_60"):
        fit(**options)


def test_a_checkpoint_of_format_1_opens_and_resumes(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "run")
    run = load_run(folder, line)
    assert (run.seeds, run.checkpoints, run.settings) == ([3, 4], [10], {"rate": 0.05})
    assert_allclose(run.model.logits.kernel[:, 0], [-1.0052269, -1.6450465], atol=1e-6)
    longer = fit(line, steps=20, directory=folder, settings=run.settings)
    assert longer.history["loss"][0, 0] == run.history["loss"][0, 0] > longer.history["loss"][0, 1]


def test_divergence_is_an_error_and_leaves_nothing(tmp_path):
    with pytest.raises(FloatingPointError, match="seed 3 stopped being finite"):
        fit(line, optimizer=optax.sgd(1e10), directory=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seeds": 4}, "seeds must list"), ({"checkpoint_every": 15}, "multiple of log_every")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_a_released_run_with_statistics_and_dropout_opens_whole(tmp_path):
    """The release wrote it by `fit(steps=20, checkpoint_every=10)`. Never rewrite it."""
    stored = Path(__file__).parent / "format_1_released"
    folder = shutil.copytree(stored / "run", tmp_path / "run")
    run, wanted = load_run(folder, build), np.load(stored / "values.npz")
    assert (run.seeds, run.checkpoints, run.settings) == ([3, 4], [0, 10, 20], {"rate": 0.05})
    for name, log in run.history.items():
        assert_array_equal(log, wanted[name])
    for step in run.checkpoints:
        values = [np.ravel(leaf) for seed in run.seeds for leaf in leaves(run.at(step, seed=seed))]
        assert_array_equal(np.concatenate(values), wanted[f"step {step}"])
    # Going on needs the optimiser's state and dropout's keys too.
    longer = fit(steps=30, checkpoint_every=10, directory=folder, settings=run.settings)
    assert_allclose(longer.history["loss"], wanted["longer"], rtol=1e-4)
