"""Assertions that several test files share."""

import contextlib

import jax
import numpy as np
from numpy.testing import assert_allclose


def assert_matches_reference(result, expected, strengths=1e-4, entries=1e-2):
    """σ and τ above the floor, and entries of R between separated modes, signs included."""
    assert result.converged, result.problems()
    live = []
    for found, wanted, floor in (
        (result.sigma, expected.sigma, result.encoder.floor),
        (result.tau, expected.tau, result.decoder.floor),
    ):
        found, above = np.asarray(found), wanted > 1.02 * float(floor)
        assert above[0]
        assert_allclose(found[above], wanted[above], rtol=0, atol=strengths)
        assert not found[wanted < 0.9 * float(floor)].any()
        live.append(above)
    compared = expected.separated & np.outer(*live)
    assert_allclose(np.asarray(result.R)[compared], expected.R[compared], rtol=0, atol=entries)


def assert_same_routing(first, second, strengths=1e-4, entries=2e-3):
    assert np.all(first.converged)
    assert np.all(second.converged)
    assert_allclose(first.sigma, second.sigma, rtol=0, atol=strengths)
    assert_allclose(first.tau, second.tau, rtol=0, atol=strengths)
    assert_allclose(first.R, second.R, rtol=0, atol=entries)


@contextlib.contextmanager
def compilations():
    """A list that gets the name of each program that XLA compiles in the block."""
    found = []

    def note(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            found.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def jacobians_of(losses, point):
    """For each leaf, by reverse mode. A row at a time compiles faster than `jacrev`."""
    pull_back = jax.jit(lambda point, row: jax.tree.leaves(jax.vjp(losses, point)[1](row)))
    values = np.asarray(losses(point))
    rows = [
        pull_back(point, row.reshape(values.shape))
        for row in np.eye(values.size, dtype=values.dtype)
    ]
    return [np.reshape(each, values.shape + each[0].shape) for each in zip(*rows, strict=True)]


def assert_gradient_matches(losses, point, step=1e-6, tolerance=1e-5):
    """Each entry of `losses(point)`, along a random line in each leaf; gives the Jacobians."""
    jacobians = jacobians_of(losses, point)
    leaves, structure = jax.tree.flatten(point)
    rng = np.random.default_rng(0)
    for place, (leaf, jacobian) in enumerate(zip(leaves, jacobians, strict=True)):
        direction = rng.normal(size=np.shape(leaf)) * np.sqrt(np.mean(np.square(leaf)))

        def moved(distance, place=place, direction=direction):
            shifted = [
                a + distance * direction * (i == place) if i == place else a
                for i, a in enumerate(leaves)
            ]
            return np.asarray(losses(jax.tree.unflatten(structure, shifted)))

        numeric = (moved(step) - moved(-step)) / (2 * step)
        exact = np.tensordot(np.asarray(jacobian), direction, np.ndim(leaf))
        assert_allclose(exact, numeric, rtol=tolerance, atol=tolerance, err_msg=f"leaf {place}")
    return jacobians
