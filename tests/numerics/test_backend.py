"""Eager calls run in NumPy. They must give what XLA gives, and leave no trace."""

import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax.numerics import backend, random
from rjax.numerics.median import middle_distance
from tests import systems
from tests.compare import assert_same_routing, compilations

X, H, Y = systems.network(620)
GROUPS = np.arange(620) // 7
KERNELS = (
    rjax.Delta() + rjax.Hamming(),
    rjax.Standardized(rjax.Matern()),
    rjax.RBF() + rjax.Linear(),
)
JOBS = {
    "exact": {"kernel": KERNELS, "groups": GROUPS, "covariates": X[:, 0]},
    "nystrom": {"method": rjax.Nystrom(24), "weights": np.arange(620) % 3, "shifts": True},
    "fourier": {"kernel": (rjax.Delta(2), rjax.Matern(), rjax.RBF()), "method": rjax.Fourier(24)},
    "finite": {
        "kernel": (rjax.Delta(2), rjax.Whitened(rjax.Linear()), rjax.Polynomial()),
        "ridge": 0,
    },
}


def validate(job, x, h, y, key):
    x = x if job == "nystrom" else (x > 0).astype(np.int32)
    return rjax.validate(x, h, y, k=2, permutations=99, key=key, **JOBS[job])


@pytest.mark.parametrize("job", JOBS)
def test_the_host_gives_what_xla_gives(job):
    arguments = job, X, H, Y[::-1] + Y / 9, jax.random.key(7)
    host, xla = validate(*arguments), jax.jit(validate, static_argnums=0)(*arguments)
    assert jax.tree.structure(host) == jax.tree.structure(xla)
    for ours, theirs in zip(*map(jax.tree.leaves, (host, xla)), strict=True):
        assert isinstance(ours, jax.Array)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_array_equal(host.held_out_rows, xla.held_out_rows)
    assert_same_routing(host.routing, xla.routing)
    for name in ("encoder", "decoder", "p_encoder", "p_decoder"):
        assert_allclose(getattr(host, name), getattr(xla, name), atol=1e-3)
    for name in ("effective_dimension", "ridge", "approximation_error"):
        assert_allclose(getattr(host.routing.h, name), getattr(xla.routing.h, name), 1e-3, 1e-6)


@pytest.mark.parametrize("job", JOBS)
def test_float32_stays_float32_on_the_host(job, x64):
    found = validate(job, X, H, Y, None)
    assert "float64" not in {a.dtype.name for a in jax.tree.leaves(found) if not a.weak_type}


def test_new_shapes_compile_nothing_and_hold_no_memory_maps():
    def maps():
        return len(Path("/proc/self/maps").read_text().splitlines())

    repr(rjax.validate(X[:20], H[:20], Y[:20]))
    before = maps() if Path("/proc/self/maps").exists() else None
    with compilations() as compiled:
        for rows in range(20, 320):
            rjax.cca(
                X[:rows], H[:rows], k=1, kernel=(rjax.Linear(), rjax.RBF()), method=rjax.Nystrom(8)
            )
        r = rjax.route(X[:rows], H[:rows], Y[:rows], k=1, method=rjax.Nystrom(8))
        rjax.observe(r, H[:rows], X[:rows]).scores(h=H)
        repr(rjax.validate(X, H, Y, groups=GROUPS).routing)
        rjax.sweep(X, [H], Y, scales=[1, 2], held_out=0.5).table()
        rjax.route_stream([(X, H, Y)], method=rjax.Nystrom(8))
    assert compiled == []
    assert before is None or maps() < before + 300
    with compilations() as compiled:
        jax.jit(lambda a: a + 1)(X)
    assert len(compiled) == 1


def test_a_users_kernel_compiles_for_a_few_lengths_only():
    kernel = rjax.Kernel(lambda a, b: jax.numpy.exp(-((a - b) ** 2).sum() / 2))
    with compilations() as compiled:
        grams = [rjax.gram(X[:rows], kernel=kernel) for rows in range(300, 620, 7)]
    assert len(compiled) <= 3
    assert_allclose(grams[0], rjax.gram(X[:300], kernel=rjax.RBF(1.0)), atol=1e-6)


def test_a_result_never_shares_memory_with_the_caller():
    memory = np.empty(H.size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # a CPU device would adopt memory on this boundary
    h = memory[start : start + H.size].reshape(H.shape)
    h[:] = H
    r = jax.block_until_ready(rjax.cca(X, h, k=1))
    before, h[:] = np.array(r.scores(b=H).b), 0
    assert_array_equal(r.scores(b=H).b, before)


def test_the_users_blas_threads_are_put_back_after_errors_and_concurrent_calls():
    def threads():
        return {
            each["num_threads"]
            for each in threadpoolctl.threadpool_info()
            if each["user_api"] == "blas"
        }

    views = X[:100], H[:100], Y[:100]
    alone = rjax.route(*views, k=2)
    with threadpoolctl.threadpool_limits(3, "blas"):
        with backend.host():
            assert (threads(), backend.workers()) == ({1}, 3)
            with backend.host(1, blas_threads=True):
                assert threads() == {3}
        with pytest.raises(ValueError, match="NaN"):
            rjax.route(X, H * np.nan, Y)
        found = []
        calls = [
            threading.Thread(target=lambda: found.append(rjax.route(*views, k=2))) for _ in "abc"
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, calls))
        assert threads() == {3}
    assert len(found) == 3
    for each in found:
        assert_same_routing(each, alone, 1e-6, 1e-6)


def test_threads_change_nothing_but_rounding(x64):
    views = systems.network(9000, dtype=np.float64)
    own = rjax.Kernel(lambda a, b: jax.numpy.exp(-((a - b) ** 2).sum()))
    options = {"k": 2, "kernel": (own, rjax.RBF(), rjax.Linear()), "method": rjax.Nystrom(16)}
    found = []
    for count in (1, 4):
        with threadpoolctl.threadpool_limits(count, "blas"):
            found.append(rjax.sweep(views[0], [views[1]] * 2, views[2], scales=[1, 2], **options))
            assert_same_routing(rjax.route(*views, **options), found[0].cell(1), 1e-10, 1e-9)
    assert_same_routing(*found, 1e-10, 1e-9)


@pytest.mark.usefixtures("engine")
def test_draws_are_those_of_jax_random():
    @backend.compiled()
    def draws(seed):
        seeds = random.split(seed, 3)
        whole = random.permutation(seeds, 2000), random.below(seeds, np.int32(77))
        return seeds, *whole, random.uniform(seed, 9, 0.01, 0.99), random.normal(seed, (3, 4))

    key = jax.random.key(5)
    keys = jax.random.split(key, 3)
    seeds, orders, numbers, uniform, normal = draws(jax.random.key_data(key))
    assert_array_equal(seeds, jax.random.key_data(keys))
    assert_array_equal(orders[2], jax.random.permutation(keys[2], 2000))
    assert_array_equal(numbers[1], jax.random.randint(keys[1], (), 0, 77))
    assert_allclose(uniform, jax.random.uniform(key, (9,), minval=0.01, maxval=0.99), rtol=1e-6)
    assert_allclose(normal, jax.random.normal(key, (3, 4)), rtol=1e-5)


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_weighted_median_is_that_of_repeated_values(dtype, x64):
    middle, rng = backend.compiled()(middle_distance), np.random.default_rng(0)
    for digits in (0, 1, 9) * 10:
        values = rng.exponential(3, size=(16, 16)).round(digits).astype(dtype)
        counts = rng.integers(0, 3, (16, 16)) * (values > 0)
        hundredfold = np.sort(np.repeat(values, 100 * counts.ravel()))
        wanted = hundredfold[49 * counts.sum() : 51 * counts.sum()].mean(dtype=float)
        assert_allclose(
            middle(values**2, counts.astype(dtype)), wanted, rtol=8 * np.finfo(dtype).eps
        )
