"""A new kernel is one class. What it does not say about itself is computed, or refused."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.kernels.base import BaseKernel
from rjax.kernels.radial import Decaying, Radial
from rjax.numerics.backend import xp
from rjax.numerics.pytree import pytree
from tests import reference, systems
from tests.compare import assert_matches_reference

X, H, Y = systems.network(80)


def cauchy(rows, bandwidth):
    return 1 / (1 + np.sum((rows[:, None] - rows) ** 2, -1) / bandwidth**2)


@pytree
class ByProfile(Radial):
    stored_as = "cauchy"
    bandwidth: float | None = None
    scale: float = 1.0

    def profile(self, squared, *, reduced):
        return 1 / (1 + squared)


@pytree
class FromRBFsProfile(rjax.RBF):
    profile = ByProfile.profile


@pytree
class FromRBFsGram(rjax.RBF):
    def gram(self, a, b, dtype, *, reduced):
        return 1 / (1 + xp.sum((a[:, None] - b) ** 2, -1) / self.bandwidth**2)


@pytree
class ByGramInJax(Decaying):
    bandwidth: float
    scale: float = 1.0

    def gram(self, a, b, dtype, *, reduced):
        return 1 / (1 + jnp.sum((a[:, None] - b) ** 2, -1) / self.bandwidth**2)


@pytree
class Silent(BaseKernel):
    bandwidth: float
    gram = FromRBFsGram.gram


CAUCHY = [ByProfile(2.0), FromRBFsProfile(2.0), FromRBFsGram(2.0), ByGramInJax(2.0)]


@pytest.mark.parametrize("kernel", CAUCHY, ids=repr)
def test_it_scales_and_takes_landmarks_by_its_own_values(kernel):
    swept = rjax.sweep(X, [H], Y, scales=[1.0, 3.0], k=2, kernel=kernel)

    def dense(view, *_):
        return cauchy(np.float64(view), 6.0 if view.shape == H.shape else 2.0)

    assert_matches_reference(swept.cell(0, 1), reference.route(X, H, Y, k=2, kernel=dense))
    near = rjax.route(X, H, Y, k=2, kernel=kernel, method=rjax.Nystrom(79))
    gram = cauchy(np.float64(H), 2.0)
    variance = np.trace(gram) / 80 - gram.mean()
    assert_allclose(near.h.ridge / near.h.relative_ridge, variance, rtol=1e-4)
    exact = swept.cell(0)
    # X's second mode is all but uncorrelated with the function that fixes its sign.
    for found, wanted in ((near.sigma, exact.sigma), (abs(near.R), abs(exact.R))):
        assert_allclose(found, wanted, atol=float(near.approximation_error))
    assert near.approximation_error < 0.05


@pytest.mark.parametrize("kernel", [*CAUCHY, Silent(2.0)], ids=repr)
def test_it_inherits_no_fourier_features(kernel):
    with pytest.raises(ValueError, match="Fourier cannot serve"):
        rjax.cca(X, H, kernel=rjax.Standardized(kernel), method=rjax.Fourier(16))


@pytest.mark.parametrize("kernel", [Silent(2.0), rjax.RBF() + Silent(2.0)], ids=repr)
def test_one_that_does_not_say_how_it_scales_is_refused_only_there(kernel):
    assert rjax.sweep(X, [H], Y, kernel=kernel).converged.all()
    with pytest.raises(ValueError, match="Silent does not say"):
        rjax.sweep(X, [H], Y, scales=[1, 2], kernel=kernel)


def test_it_is_stored_only_under_a_name_of_its_own(tmp_path):
    pair = rjax.cca(X, H, kernel=ByProfile())
    rjax.save(tmp_path / "pair", pair)
    assert_allclose(rjax.load(tmp_path / "pair").scores(a=X).a, pair.scores(a=X).a)
    with pytest.raises(ValueError, match="FromRBFsProfile: it does not say how it is stored"):
        rjax.save(tmp_path / "pair", rjax.cca(X, H, kernel=FromRBFsProfile()))
