"""Nonlinear kernels, exact and approximate, against dense references and planted cases."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import eigh

import rjax
from rjax import calculus
from rjax.calculus import cka
from tests import reference, systems
from tests.pictures import assert_drawn

N = 600
RNG = np.random.default_rng(0)
X, NOISE, OTHER = RNG.normal(size=(3, N, 3)).astype(np.float32)
H = np.tanh(1.5 * X) + 0.2 * NOISE
Y = np.float32(H * [1, 0.5, 0.2] + 0.1 * OTHER)
HALF = tuple(view[: N // 2] for view in (X, H, Y))
METHODS = pytest.mark.parametrize(
    ("method", "tolerance"), [(None, 5e-4), (rjax.Nystrom(150), 0.01)], ids=["exact", "nystrom"]
)


def centred(gram):
    return gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()


@METHODS
def test_compare_matches_pooled_whitening(method, tolerance):
    x, h, y = HALF
    other_h, other_y = x**3, np.float32(y[:, ::-1] + 0.3)
    found = rjax.compare(x, (h, y), (other_h, other_y), k=3, ridge=0.01, method=method)
    zx, zh = (reference.whitened(reference.rbf(view), ridge=0.01) for view in (x, h))
    pooled = reference.whitened(reference.rbf(np.vstack([y, other_y])), ridge=0.01) * 2**0.5
    first, second = np.split(pooled, 2)
    assert_allclose(found.distance, reference.distance(zx, first - second), atol=tolerance)
    alone = reference.route(x, other_h, other_y, k=3, ridge=0.01)
    assert_allclose(found.tau[1], alone.tau, atol=tolerance)
    assert_allclose(found.R[1], alone.R, atol=4 * tolerance)
    cka = reference.cka(reference.rbf(h), reference.rbf(other_h))
    assert_allclose(found.similarity.cka, cka, atol=1e-5)
    assert_allclose(found.sigma[0], np.linalg.svd(zx.T @ zh)[1][:3], atol=tolerance)


@METHODS
def test_truncation_and_composition_count_every_mode(method, tolerance):
    routing = rjax.route(*HALF, k=3, ridge=0.01, method=method)
    zx, zh, zy = (reference.whitened(reference.rbf(view), ridge=0.01) for view in HALF)
    (u, sigma, w), (w_tilde, tau, v) = np.linalg.svd(zx.T @ zh), np.linalg.svd(zh.T @ zy)
    whole = zx.T @ zh @ zh.T @ zy
    left = whole - (u[:, :3] * sigma[:3]) @ w[:3] @ (w_tilde[:, :2] * tau[:2]) @ v[:2]
    found = calculus.truncate(routing, *HALF, keep=(3, 2))
    assert_allclose(found.top_error, np.linalg.norm(left), atol=tolerance)
    assert_allclose(found.top_bound, sigma[3] * tau[0] + sigma[0] * tau[2], atol=tolerance)
    assert np.linalg.norm(left, 2) < found.top_bound
    assert 0.3 < found.beyond < found.error <= found.top_error

    residual = np.linalg.norm(zx.T @ (zy - zy @ zy.T @ zy)) / np.linalg.norm(zx.T @ zy)
    assert residual > 0.1  # although z is y
    assert_allclose(calculus.compose(routing, *HALF, HALF[2]).residual, residual, atol=tolerance)


@METHODS
def test_the_data_processing_constant_is_the_generalised_eigenvalue(method, tolerance):
    x, h, y = HALF
    layers = [h, h / 2, np.sin(3 * h)]
    found = calculus.depth(x, layers, y, k=3, ridge=0.01, method=method).unwhitened
    bandwidth = np.exp(np.mean(np.log([reference.median(layer) for layer in layers])))
    grams = [centred(reference.rbf(layer, bandwidth)) / len(x) for layer in layers]
    for step in range(2):
        delta = 0.01 * (np.trace(grams[step]) + np.trace(grams[step + 1])) / 2
        top = eigh(grams[step + 1], grams[step] + delta * np.eye(len(x)), eigvals_only=True)[-1]
        assert_allclose(found.kappa[step, 1], top**0.5, rtol=tolerance)
    squares = np.linalg.eigvals(centred(reference.rbf(x)) / len(x) @ grams[1]).real
    assert_allclose(found.encoder[1], np.sqrt(np.sort(squares)[::-1][:3]), rtol=tolerance)
    assert (found.encoder[1:] <= found.encoder_bound).all()
    assert (found.decoder[1:] <= found.decoder_bound).all()
    assert found.kappa[1, 2] > 2 * found.kappa[1, 0]  # the sine makes new features


def test_nonlinear_modes_as_directions_and_features():
    x, h, y = (np.vstack([view[::2], -view[::2]]) for view in HALF)
    routing = rjax.route(x**2, h, y, k=3, ridge=0.01)
    found = calculus.directions(routing, h)
    assert not found.exact
    assert found.decoder_r2[0] > 0.9
    assert found.encoder_r2.max() < 1e-3  # x² is even in h
    features = np.column_stack([h**2, h])
    written = calculus.feature_profiles(routing, h, activations=features).from_input
    dense = reference.route(x**2, h, y, k=3, ridge=0.01)
    profile = (features / features.std(0)).T @ dense.scores[1] / len(h)
    assert_allclose(written, np.linalg.norm(profile * dense.sigma, axis=1), atol=1e-3)
    assert written[:3].min() > 100 * written[3:].max()


@pytest.mark.parametrize("method", [None, rjax.Nystrom(150)], ids=repr)
def test_translation_tells_a_lossy_encoder_from_a_faithful_one(method):
    y = np.float32(np.tanh(X) * [1, 0, 0] + 0.1 * OTHER)
    options = {"k": 3, "ridge": 0.01, "method": method}
    faithful = calculus.translate(X, np.sinh(X[:, ::-1] / 2), (H, y), **options)
    assert abs(faithful.encoder_gap[0]) < 0.02
    assert abs(faithful.translation_gap[0]) < 0.02
    assert faithful.stitched[0] > 0.9
    assert_allclose(faithful.held_out_R[:, 0], faithful.R[:, 0], atol=0.2)
    copy = calculus.translate(X, -2 * H, (H, y), **options)
    assert_allclose(copy.R, copy.native_R, atol=1e-3)

    lossy = calculus.translate(X, np.float32(X * [0, 1, 1]), (H, y), **options)
    assert lossy.encoder_gap[0] > 0.75
    assert abs(lossy.stitched[0]) < 0.2
    assert lossy.native[0] > 0.9


def test_the_translation_gap_is_what_the_target_cannot_carry():
    found = calculus.translate(
        X, X, (np.float32(X * [1, 0, 0]), X), k=3, kernel=rjax.Linear(), ridge=0
    )
    assert_allclose(found.encoder_gap, 0, atol=1e-4)
    assert_allclose(found.translation_gap, [0, 1, 1], atol=1e-4)
    assert_drawn(found, found.R)


@pytest.mark.parametrize("method", [None, rjax.Nystrom(150)], ids=repr)
def test_bypass_finds_a_skip_and_nothing_in_a_chain(method):
    found = rjax.bypass(*systems.skip(0.3, N), method=method)
    assert abs(found.share - 0.3) < 3 * found.error < 0.1
    chain = rjax.bypass(*systems.skip(0, N), method=method)
    assert abs(chain.share) < 0.01
    assert chain.explained > 0.85
    assert chain.composition_residual > 0.1


def test_bypass_narrows_its_bandwidth_for_a_fast_function():
    x, h, _ = systems.skip(0, N)
    h = np.float32(np.tanh(h) * [0, 1, 0])
    found = rjax.bypass(x, h, np.sin(12 * h[:, 1]))
    assert found.explained > 0.99
    assert abs(found.share) < 1e-3


@pytest.mark.parametrize("worth", [0, 0.5])
def test_bypass_of_rows_that_nearly_repeat_within_groups(worth):
    groups = np.arange(N) // 3
    distinct = systems.skip(worth, N // 3)
    x, h, y = (view[groups] for view in distinct)
    found = rjax.bypass(x + 0.02 * NOISE, h + 0.02 * OTHER, y, groups=groups)
    assert abs(found.share - rjax.bypass(*distinct).share) < 0.01 + found.error


def test_bypass_is_blind_to_the_units_of_h_and_follows_those_asked_of_y():
    h = np.float32(X * [1000, 1, 0])
    for kernel in ({}, {"kernel": rjax.Linear()}):
        assert abs(rjax.bypass(X, h, h[:, 1], **kernel).share) < 0.01
    found = rjax.bypass(X, h, np.float32(X * [100, 1, 1]), kernel=rjax.Standardized(rjax.RBF()))
    assert abs(found.share - 1 / 3) < 3 * found.error


def test_bypass_of_labels():
    a, b = RNG.integers(3, size=(2, N))
    kernels = rjax.Delta(), rjax.Delta(classes=3), rjax.Delta(classes=3)
    pairs = np.column_stack([a, b])
    assert rjax.bypass(pairs, a, (a + b) % 3, kernel=kernels).share > 0.97
    assert abs(rjax.bypass(pairs, a, 2 - a, kernel=kernels).share) < 1e-3


def test_a_nonlinear_code_gains_and_a_linear_one_does_not():
    angle = 2.5 * np.tanh(X[:, 0])
    wound = np.float32(
        np.column_stack([np.cos(2 * angle), np.sin(2 * angle), X[:, 1]])
        * (3 + angle[:, None] * [1, 1, 0])
    )
    found = calculus.nonlinear_gain(X, 100 * wound, Y, k=3)
    assert abs(found.encoder[0]) < 0.01
    assert found.encoder[1] > max(0.2, 5 * found.encoder_error[1])
    assert (found.nonlinear.routing.sigma >= found.linear.routing.sigma - 1e-5).all()
    assert_drawn(found, found.nonlinear.encoder)
    plain = calculus.nonlinear_gain(X, X + 0.5 * NOISE, Y, k=3)
    assert (plain.encoder < 2 * plain.encoder_error).all()


def test_a_coarse_mode_outlives_a_fine_one_and_noise_never_lives():
    x = np.column_stack([X[:, 0], np.sin(6 * X[:, 0]), OTHER[:, 0]]) + [0.1, 0.4, 0] * NOISE
    h, linear = np.float32(X * [1, 0, 0]), rjax.Linear()
    found = calculus.persistence(
        x, h, OTHER[::-1], k=3, kernel=(linear, rjax.RBF(), linear), scales=[0.1, 0.2, 0.4, 4, 8]
    )
    assert found.encoder.lifetime[0].tolist() == [5, 3, 0]
    assert found.encoder.partners[0, 0].tolist() == [0] * 5
    assert not found.decoder.lifetime.any()
    assert_drawn(found, found.decoder.held_out)


MIXING = RNG.normal(size=(8, 8)).astype(np.float32) / 3
RECODINGS = {
    "exp": np.exp,
    "cube of a mixture": lambda x: (x @ MIXING) ** 3,
    "mixture of sigmoids": lambda x: 1 / (1 + np.exp(-2 * x)) @ MIXING,
    "no usual activation": lambda x: x + 0.9 * np.sin(x) + np.exp(x),
}


@pytest.mark.parametrize("name", RECODINGS)
def test_nothing_bypasses_an_invertible_recoding(name):
    x = np.random.default_rng(1).normal(size=(300, 8)).astype(np.float32)
    assert abs(rjax.bypass(x, RECODINGS[name](x), np.c_[x, x[:, 0] * x[:, 1]]).share) < 0.02


def test_a_system_is_within_its_error_of_its_rerun_and_far_from_another():
    rng = np.random.default_rng(0)
    x, (w, other) = rng.normal(size=(200, 8)), rng.normal(size=(2, 8, 8)) / 3

    def run(w):
        h = np.tanh(x @ w) + 0.3 * rng.normal(size=x.shape)
        return h, h @ w.T + 0.3 * rng.normal(size=x.shape)

    found = calculus.compare_all(x, [*(run(w) for _ in range(4)), run(other)], k=1)
    distance, error = np.asarray(found.relative_distance), np.asarray(found.relative_distance_error)
    assert (distance[:4, :4] <= 2.5 * error[:4, :4]).all()
    assert distance[:4, :4].max() < 0.2
    assert (distance[4, :4] > np.maximum(0.5, 10 * error[4, :4])).all()


def test_where_no_input_repeats_noise_cannot_be_told_apart_and_the_error_says_so():
    kernels = rjax.Delta(), rjax.Linear(), rjax.Linear()
    found = rjax.compare(np.arange(90), (H[:90], Y[:90]), (H[:90], -Y[:90]), k=1, kernel=kernels)
    assert_allclose([found.relative_distance, found.relative_distance_error], 2**0.5, atol=1e-4)


@pytest.mark.parametrize("kernel", [rjax.RBF(), rjax.Linear()], ids=repr)
def test_cka_is_one_for_a_wide_layer_with_itself_and_zero_for_noise(kernel):
    a, b = np.random.default_rng(0).normal(size=(2, 128, 512))
    options = {"kernel": kernel, "method": rjax.Nystrom(16)}
    assert_allclose(calculus.similarity(a, a, **options).cka, 1, atol=1e-5)
    assert abs(calculus.similarity(a, b, **options).cka) < 0.04


def test_cka_counts_each_weighted_tuple_of_distinct_rows(monkeypatch):
    weights, (x, h) = np.array([1, 3, 0, 2, 1, 1, 2.0]), (view[:7] for view in (X, H))
    tuples = np.array(list(itertools.permutations(range(7), 4)))
    (i, j, q, r), shares = tuples.T, weights[tuples].prod(1)

    def hsic(k, m):
        return shares @ (k[i, j] * (m[i, j] - 2 * m[i, q] + m[q, r]))

    for kernel, gram in (
        (rjax.Linear(), reference.linear),
        (rjax.RBF(2.0), lambda v: reference.rbf(v, 2)),
    ):
        k, m = gram(x), gram(h)
        found = calculus.similarity(x, h, kernel=kernel, weights=weights).cka
        assert_allclose(found, hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m)), atol=1e-4)
    whole = calculus.similarity(X, H, method=rjax.Nystrom(8)).cka
    monkeypatch.setattr(cka, "_ALL_PAIRS_ROWS", 200)
    monkeypatch.setattr(cka, "_BLOCK_ROWS", 200)
    assert_allclose(calculus.similarity(X, H, method=rjax.Nystrom(8)).cka, whole, atol=0.01)
