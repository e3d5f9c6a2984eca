"""What would run on a GPU or a TPU, read from programs that are lowered for them on a CPU."""

import re
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rjax

ROOT = Path(__file__).parents[1]
PORTABLE = {"Sharding", "shape_assertion"}
ON_CUDA = ("cu_", "cusolver_", "cublas_")
ON_TPU = ("Eigh", "Qr", "ProductOfElementaryHouseholderReflectors", "Cholesky")


def routing(**options):
    return lambda x, h, y, weights: rjax.route(x, h, y, k=2, weights=weights, **options)


def sweeping(x, h, y, weights):
    options = {"scales": [0.5, 2], "ridges": [None, 0.1], "method": rjax.Nystrom(16)}
    return rjax.sweep(x, [h, -h], y, k=2, chunk=2, **options)


OWN = rjax.Kernel(lambda a, b: (a @ b) ** 2)  # a product that asks for no precision itself
JOBS = {
    "exact": (300, routing()),
    "exact by products": (40_000, routing(method=rjax.Exact())),
    "nystrom": (9000, routing(method=rjax.Nystrom(16), kernel=(rjax.Linear(), rjax.RBF(), OWN))),
    "fourier": (300, routing(method=rjax.Fourier(16))),
    "linear": (300, routing(kernel=rjax.Linear(), ridge=0)),
    "sweep": (300, sweeping),
    "causal": (
        300,
        lambda x, h, y, weights: rjax.causal.route(x, h, jnp.sin, k=2, weights=weights),
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_fit_and_its_gradient_lower_for_cuda_and_tpu(job, monkeypatch):
    # Some routines are chosen by the backend while tracing. It must not be the CPU's choice.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    rows, fit = JOBS[job]

    def loss(*arrays):
        r = fit(*arrays)
        return r.sigma.sum() + r.tau.sum() + (r.R**2).sum(), jax.tree.leaves(r)

    arrays = [jax.ShapeDtypeStruct((rows, *width), np.float32) for width in ((6,), (8,), (5,), ())]
    program = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))
    text = jax.export.export(program, platforms=("cuda", "tpu"))(*arrays).mlir_module()

    products = [line for line in text.splitlines() if "stablehlo.dot" in line]
    assert len(products) > 20
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
    assert not re.search(r"[x<]f64>|stablehlo\.(convolution|send|recv|infeed|outfeed)", text)
    calls = set(re.findall(r"custom_call @(\w+)", text))
    assert any(call.startswith(ON_CUDA) for call in calls)
    assert {call for call in calls - PORTABLE if not call.startswith(ON_CUDA + ON_TPU)} == set()


def test_the_extras_are_those_of_jax_and_stay_out_of_the_lock():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for name in ("cuda", "tpu"):
        (requirement,) = project["optional-dependencies"][name]
        extra = re.fullmatch(r"jax\[(\w+)\]>=[\d.]+", requirement)[1]
        assert extra.startswith(name)
        assert extra in metadata("jax").get_all("Provides-Extra")
    assert not re.search("cuda|nvidia|libtpu", (ROOT / "requirements.lock").read_text())
