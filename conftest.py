"""Options and fixtures for the tests and the doctests."""

import gc
import os
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

_SUITS_HOST = "rjax.numerics.backend._suits_host"

# They have no doctests, and need the extra "hf".
collect_ignore = ["rjax/sites/pytorch", "tests/tiny_models.py", "tests/crossings.py"]
collect_ignore += ["tests/sites/by_hand.py"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile",
        action="store_true",
        help="Turn off XLA's code optimiser. Compiling is most of the suite's time.",
    )
    parser.addoption(
        "--xla",
        action="store_true",
        help="Compile eager calls too, as large ones are on an accelerator.",
    )


def pytest_configure(config):
    os.environ["MPLBACKEND"] = "agg"
    if config.getoption("numprocesses", None):
        # Idle threads spin, and slow the other workers.
        os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    if config.getoption("--quick-compile"):
        # Tracing makes millions of small objects, and lowering records a traceback for each step.
        gc.set_threshold(200_000, 20, 100)
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
        flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        flags += " --xla_cpu_parallel_codegen_split_count=1"
        if version("jaxlib").startswith("0.10."):
            flags += " --xla_cpu_use_fusion_emitters=false"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The manual's pages run with the notebooks. The README and the docstrings run by default."""
    for item in items:
        if item.path.parent.name == "docs":
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _engine_for_all(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("--xla"):
            patch.setattr(_SUITS_HOST, lambda leaves: False)
        yield


@pytest.fixture(params=["host", "xla"])
def engine(request, monkeypatch):
    """Run a test twice: as eager calls run on a CPU, and as large ones run on an accelerator."""
    if request.param == "xla":
        monkeypatch.setattr(_SUITS_HOST, lambda leaves: False)


@pytest.fixture
def x64():
    import jax

    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Hundreds of live executables exhaust the 65,530 memory maps that Linux allows a process."""
    yield
    if psutil.LINUX and Path("/proc/self/maps").read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
