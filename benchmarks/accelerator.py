"""Speed and accuracy on a GPU or TPU: python -m benchmarks.accelerator [--small]

`--small` shrinks the jobs, to try the script on a CPU. It needs none of the peers.
"""

import functools
import sys

import jax
import numpy as np

import rjax
from benchmarks.job import Network, network, require_agreement, spectra
from benchmarks.timing import describe_machine, matmul_rate, race


def measure(job: Network, method: rjax.Exact | rjax.Nystrom, rate: float) -> None:
    """Times rows that are already on the device, and checks them against float64."""
    route = functools.partial(job._replace(views=jax.device_put(job.views)).route, method=method)
    timing = race(f"{method}, N={len(job.views[0]):,}", {"rjax": route})["rjax"]
    print(f"  compiled in {timing.first - timing.median:.1f} s")
    if isinstance(method, rjax.Nystrom):
        print(f"  {job.operations(method=method) / timing.median / rate:.0%} of the product rate")
    found = spectra(route())
    has_float64 = jax.default_backend() != "tpu"
    with jax.enable_x64(), jax.default_device(None if has_float64 else "cpu"):
        wide = job._replace(views=tuple(view.astype(np.float64) for view in job.views))
        require_agreement(found, spectra(wide.route(method=method)), 1e-4)


def main() -> None:
    small = sys.argv[1:] == ["--small"]
    if jax.default_backend() == "cpu" and not small:
        raise SystemExit(
            "JAX sees no accelerator: install rjax[cuda] or rjax[tpu], or pass --small"
        )
    describe_machine("jax")
    rate = matmul_rate(1024 if small else 8192)
    print(f"float32 products run at {rate / 1e12:.2f} TFLOP/s")
    measure(network(1024 if small else 8192), rjax.Exact(), rate)
    measure(network(2**14 if small else 2**20), rjax.Nystrom(2048), rate)


if __name__ == "__main__":
    main()
