"""Linear systems at ridge 0, where every answer is known exactly. One shape, to compile once."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles
from scipy.stats import ortho_group

import rjax
from analysis.systems import transducers
from rjax import calculus
from rjax.calculus import truncation
from rjax.stats.alignment import alignment
from tests import reference, systems
from tests.pictures import assert_drawn

N = 200
LINEAR = {"kernel": rjax.Linear(), "ridge": 0}
SIGMA, TAU = np.array([0.9, 0.7, 0.5]), np.array([0.8, 0.6, 0.4])
R = np.array([[0.0, 0.1, 0.05], [0.1, 0.0, 0.8], [0.9, 0.3, -0.1]])
X, H, Y = map(np.float32, systems.chain(SIGMA, R, TAU, N))
PATHS = SIGMA[:, None] * R * TAU
TURN = ortho_group.rvs(6, random_state=0).astype(np.float32)
SIZE = reference.distance(X / N**0.5, Y / N**0.5)  # ‖σRτ‖, less what the noise in Y adds
READ = np.linalg.lstsq(H, Y, rcond=None)[0]


def route(x=X, h=H, y=Y):
    return rjax.route(x, h, y, k=3, **LINEAR)


def close(found, expected, tolerance=2e-5):
    assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_attribution():
    found = calculus.attribution(route())
    close(found.paths, PATHS)
    close(found.encoder, (PATHS**2).sum(1) / (PATHS**2).sum())
    close(found.decoder, (PATHS**2).sum(0) / (PATHS**2).sum())
    apart = map(np.float32, systems.chain(SIGMA, 0 * R, TAU, N))
    assert calculus.attribution(route(*apart)).mass < 1e-9


@pytest.mark.parametrize("angle", [0, 0.4, np.pi / 2])
def test_angles_between_observables(angle):
    routing = route()
    first, second = (
        rjax.observe(routing, H, H[:, :2] @ np.float32([np.cos(a), np.sin(a)])) for a in (0, angle)
    )
    found = calculus.observable_angles(first, second)
    close(found.angles[0], angle, 1e-3)
    assert (found.ranks.tolist(), found.forced) == ([1, 1], 0)
    assert calculus.observable_angles(routing, routing).forced == 1
    unread = rjax.observe(routing, H, H[:, 4])
    assert calculus.observable_angles(first, unread).ranks.tolist() == [1, 0]


def test_composition_is_exact_for_a_linear_function_and_says_when_it_is_not():
    z = Y @ np.float32([[1, 0, 1], [2, 1, 3], [0, 1, 1]])
    found, refitted = calculus.compose(route(), X, H, Y, z), route(y=z)
    close(found.tau, refitted.tau)
    close(found.R, refitted.R, 1e-4)
    assert max(found.residual, found.decoder_residual) < 1e-4

    unrelated = np.float32(X - Y @ np.linalg.lstsq(Y, X, rcond=None)[0])
    found = calculus.compose(route(), X, H, Y, unrelated)
    close([found.residual, found.decoder_residual], 1, 1e-4)
    assert not found.tau.any()


def test_truncation_keeps_the_modes_that_are_joined():
    found = calculus.truncate(route(), X, H, Y, keep=1)
    assert (found.encoder.tolist(), found.decoder.tolist(), found.exhaustive) == ([2], [0], True)
    total = (PATHS**2).sum()
    close([found.error, found.top_error], np.sqrt([total - PATHS[2, 0] ** 2, total]))
    close(found.top_bound, 0.7 * 0.8 + 0.9 * 0.6)
    assert np.linalg.norm(PATHS, 2) < found.top_bound
    assert calculus.truncate(route(), X, H, Y, keep=3).error < 1e-3


@given(st.integers(0, 10**6))
def test_the_best_block_matches_brute_force(seed):
    mass = np.random.default_rng(seed).random((6, 5), np.float32) ** 4
    subsets = itertools.product(*(itertools.combinations(range(n), 2) for n in mass.shape))
    rows, columns, _ = truncation.best_block(mass, (2, 2))
    close(mass[np.ix_(rows, columns)].sum(), max(mass[np.ix_(*s)].sum() for s in subsets))


def test_alternating_finds_a_planted_block():
    mass = np.random.default_rng(0).random((60, 60), np.float32)
    mass[np.ix_(range(3, 60, 6), range(5, 60, 6))] += 0.7
    rows, columns, exhaustive = jax.jit(truncation.best_block, static_argnums=1)(mass, (10, 10))
    assert (rows.tolist(), columns.tolist()) == ([*range(3, 60, 6)], [*range(5, 60, 6)])
    assert not exhaustive


def compare(first, second):
    return rjax.compare(X, first, second, k=3, **LINEAR)


def test_a_rotated_copy_is_the_same_at_every_level():
    found = compare((H, Y), (H @ TURN, Y))
    close(found.sigma, [SIGMA] * 2)
    close(found.tau, [TAU] * 2)
    close([found.input_overlap, found.output_overlap], [np.eye(3)] * 2)
    close([*found.R, found.aligned_R, found.projected_R], [R] * 4)
    close([found.distance, found.factored_distance, found.routing_distance], 0)
    close([found.similarity.cka, found.similarity.svcca], 1)


def test_opposite_outputs_are_told_apart():
    found = compare((H, Y), (H, -Y))
    close([found.distance, found.relative_distance], [2 * SIZE, 2**0.5])
    close(found.aligned_R, -R)


def test_louder_outputs_change_the_distance_and_no_level():
    found = compare((H, Y), (H, 3 * Y))
    close([found.tau[1], found.output_overlap.diagonal()], [TAU, np.ones(3)])
    close([found.routing_distance, found.distance], [0, 2 * SIZE / 5**0.5])


def test_modes_in_another_order_and_another_routing():
    sigma, routing = SIGMA[[1, 2, 0]], R[::-1] * [1, -1, 1]
    _, h, y = map(np.float32, systems.chain(sigma, routing, TAU, N))
    found = compare((H, Y), (h, y))
    close(np.abs(found.input_overlap), np.eye(3)[:, [2, 0, 1]])
    pooled = np.linalg.inv(np.linalg.cholesky(np.cov(np.vstack([Y, y]).T, bias=True))).T
    close(found.distance, reference.distance(X / N**0.5, (Y - y) @ pooled / N**0.5))
    # Both are Markov, and k is the rank.
    close(found.factored_distance, np.linalg.norm(X.T @ (Y - y) @ pooled / N))
    close(found.factored_distance**2, found.masses.sum() - 2 * found.shared_mass)
    close(np.abs(found.aligned_R), np.abs(routing), 0.01)
    spans = [np.linalg.svd(matrix)[0][:, :2] for matrix in (R, routing)]
    close(found.angles.angles[:2], subspace_angles(*spans)[::-1], 2e-3)


@given(st.integers(0, 10**6))
def test_alignment_undoes_order_signs_and_turns_within_ties(seed):
    rng = np.random.default_rng(seed)
    sizes, order = np.array([1, 2, 1, 3]), rng.permutation(4)
    starts = np.cumsum(sizes) - sizes
    truth = np.zeros((7, 7), np.float32)
    for start, size in zip(starts, sizes, strict=True):
        truth[start : start + size, start : start + size] = np.linalg.qr(
            rng.normal(size=(size,) * 2)
        )[0]
    truth = truth[:, np.concatenate([starts[b] + np.arange(sizes[b]) for b in order])]
    blocks = [np.repeat(np.cumsum(s) - s, s) for s in (sizes, sizes[order])]
    leaks = 0.1 * rng.uniform(-1, 1, (7, 7)) * (truth == 0)
    close(jax.jit(alignment)(np.float32(0.9 * truth + leaks), *blocks), truth, 1e-4)


def test_all_pairs_form_a_metric():
    found = calculus.compare_all(X, [(H, Y), (H @ TURN, -Y), (H**3, Y)], k=3, **LINEAR)
    close(found.distance, 2 * SIZE * np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]))
    close(found.input_overlap[0, 2], found.input_overlap[2, 0].T)
    close(found.routing_distance[0, 2], compare((H, Y), (H**3, Y)).routing_distance, 1e-4)


def test_similarity_matches_its_definitions():
    scaled = H * np.float32([3, 1, 2, 0.01, 0.01, 1])
    found = calculus.similarity(X, scaled, **LINEAR)
    hsic = np.sum((X.T @ scaled / N) ** 2)
    close(found.hsic, hsic)
    close(found.cka, reference.cka(reference.linear(X), reference.linear(scaled)))
    close([found.svcca, found.kernel_information], [SIGMA.mean(), -np.log2(1 - SIGMA**2).sum() / 2])
    apart = np.float32(systems.white(N, 9))
    found = calculus.similarity(apart[:, :3], apart[:, 3:], **LINEAR)
    close([found.hsic, found.svcca, found.kernel_information], 0)


def test_directions_read_the_modes_and_patterns_write_them():
    mix = np.float32(TURN * [1, 2, 3, 4, 5, 6])
    found = calculus.directions(route(h=H @ mix), H @ mix)
    reading = np.linalg.inv(mix)[:, :3]
    close(found.encoder, reading / np.linalg.norm(reading, axis=0))
    close(found.encoder_patterns, mix[:3].T, 1e-4)
    close([found.encoder_r2, found.decoder_r2], 1)
    assert found.exact


def test_pca_finds_the_modes_only_if_they_are_the_largest():
    for scales, share in (([6, 5, 4, 3, 2, 1], 1), ([1, 2, 3, 4, 5, 6], 0)):
        h = H * np.float32(scales)
        close(calculus.pca_baseline(route(h=h), h).encoder_r2, share)


def test_top_rows():
    weights = np.ones(N)
    weights[X[:, 0].argmax()] = 0
    found = calculus.top_rows(route(), x=X, count=4, weights=weights)
    assert found.highest.u[:, 0].tolist() == np.argsort(-X[:, 0])[1:5].tolist()
    assert found.lowest.u[:, 2].tolist() == np.argsort(X[:, 2])[:4].tolist()
    assert found.highest.w is None
    assert (calculus.top_rows(route(), x=0 * X, count=4).highest.u == -1).all()


def test_feature_profiles():
    features = np.float32(np.diag([2, 1, 1, 1, 0, 1]))
    found = calculus.feature_profiles(route(), H, directions=features)
    close(found.from_input, [*SIGMA, 0, 0, 0])
    close(found.decoder[:3], R)
    close(found.to_output[:3], np.linalg.norm(R * TAU, axis=1))
    close(calculus.feature_profiles(route(), H, activations=H @ features).decoder, found.decoder)


def test_block_mass():
    skewed = X[:, :2] @ [[1e6, 1], [0, 5]] + [0, 1e9]
    found = calculus.block_mass(route(), X, Y, [skewed, X[:, 2]], [Y[:, 0], Y[:, 1:]])
    expected = np.add.reduceat(np.add.reduceat(PATHS**2, [0, 2]), [0, 1], axis=1)
    close(found.shares, expected / expected.sum())
    close(found.encoder, [[1, 0], [1, 0], [0, 1]])
    assert found.overlap < 1e-4
    other = calculus.block_mass(route(), X, Y, [H[:, 3:5], H[:, 4]], [Y[:, 0], Y[:, 1:]])
    close([other.shares.max(), other.overlap], [0, 1])


@pytest.mark.parametrize("keep", [False, True])
def test_ablation_takes_a_modes_share_of_the_output(keep):
    shares = TAU**2 / (TAU**2).sum()
    found = calculus.ablate(route(), H, lambda h: h @ READ, decoder=[0], keep=keep, draws=300)
    close([found.intact, found.modes], [1, shares[0] if keep else 1 - shares[0]])
    close([found.isotropic.mean(), found.whitened.mean()], 1 / 6 if keep else 5 / 6, 0.03)
    close(found.moved, 5 / 6 if keep else 1 / 6, 1e-4)


def test_a_mixture_of_modes_can_be_ablated():
    mixture = np.array([[0.6], [0.8], [0]])
    found = calculus.ablate(route(), H, lambda h: h[:, :2] @ mixture[:2], encoder=mixture, draws=2)
    close(found.modes, 0)


def test_a_mode_that_is_present_but_unused_ablates_to_nothing():
    close(calculus.ablate(route(), H, lambda h: h[:, 1:], encoder=0, draws=2).modes, 1)


def test_an_ablation_exposes_a_skip():
    copy = np.float32(np.hstack([X, H[:, 3:]]))
    found = calculus.ablate(route(h=copy, y=X), copy, lambda h: X + 0 * h[:, :3], decoder=[0, 1, 2])
    close(found.modes, 1)


def test_the_fitted_rows_keep_their_weights_and_covariates():
    position, junk = np.arange(N) % 10, np.arange(N) >= 180
    x, h, y = (np.float32(v + position[:, None] + 99 * junk[:, None] * v) for v in (X, H, Y))
    routing = rjax.route(x, h, y, k=3, weights=~junk, covariates=position, **LINEAR)
    assert calculus.top_rows(routing, h=h, count=4).highest.w.max() < 180
    close(calculus.block_mass(routing, x, y, [x], [y], weights=~junk).shares, 1, 1e-3)
    features = np.column_stack([routing.scores(h=h).w[:, 0], position])
    close(calculus.feature_profiles(routing, h, activations=features).encoder[:, 0], [1, 0], 1e-3)
    close(calculus.ablate(routing, h, jnp.sin, encoder=[0, 1, 2], decoder=[0, 1, 2]).moved, 1, 1e-3)
    with pytest.raises(ValueError, match="fitted with weights"):
        calculus.block_mass(routing, x, y, [x], [y])

    # New rows bring covariates of their own, whose effect may differ from that in the fitted rows.
    new, place = np.float32(H + np.sin(position)[:, None])[:100], position[:100]
    left = new - np.array([new[place == p].mean(0) for p in range(10)])[place]
    expected = (left / left.std(0)).T @ routing.scores(h=left).w / 100
    found = calculus.feature_profiles(routing, new, activations=new, covariates=place)
    close(found.encoder, expected, 1e-3)
    with pytest.raises(ValueError, match="pass those of these 100 rows"):
        calculus.directions(routing, new)


def test_perturbation_bounds_hold_and_use_the_gap_above():
    routing, error = route(), 0.02
    bounds = rjax.stats.perturbation_bounds(routing, error=error)
    close(bounds.encoder, np.arcsin(2**0.5 * error / (0.2 - error)))
    rng, worst = np.random.default_rng(0), 0
    for _ in range(200):
        modes = []
        for outer in (X, Y):
            noise = rng.normal(size=(3, 6))
            vectors = np.linalg.svd(outer.T @ H / N + error * noise / np.linalg.norm(noise, 2))[2][
                :3
            ]
            modes.append(vectors * np.sign(np.sum(vectors * (outer.T @ H), 1))[:, None])
        worst = np.maximum(worst, np.abs(modes[0] @ modes[1].T - R))
    assert (worst < bounds.R).all()
    assert worst.max() > bounds.R.max() / 6

    near = route(*map(np.float32, systems.chain([0.9, 0.89, 0.3], R, TAU, N)))
    close(rjax.stats.perturbation_bounds(near, error=error).encoder[:2], np.pi / 2)
    close(rjax.stats.perturbation_bounds(near).errors, (3**0.5 + 6**0.5) / N**0.5)


def test_depth_of_a_shrinking_then_rewired_state():
    rewired = np.hstack([H[:, :3] + H[:, 3:], systems.white(N, 3, seed=1)])
    found = calculus.depth(X, [H, H @ TURN / 2, np.float32(rewired)], Y, k=3, **LINEAR)
    close(found.sigma[:2], [SIGMA] * 2)
    close(found.unwhitened.encoder[:2], [SIGMA, SIGMA / 2])
    close(found.unwhitened.kappa[0], 0.5 / np.sqrt(1 + 3.75 * found.unwhitened.slacks))
    assert found.rotation[0] < 2e-3
    assert_drawn(found, np.degrees(found.rotation))
    operators = []
    for h in (H, rewired):
        polar = [np.linalg.svd(v.T @ np.linalg.svd(h, False)[0]) for v in (X, Y)]
        (u, _, w), (v, _, w_tilde) = polar
        operators.append((u @ w[:3] @ w_tilde[:3].T @ v.T).ravel())
    cosine = operators[0] @ operators[1] / np.prod(np.linalg.norm(operators, axis=1))
    assert cosine < 0.99
    close(found.rotation[1], np.arccos(cosine), 1e-3)


def test_algorithms_are_equal_up_to_rotation_width_and_pace():
    x, y, carry, two_pass = transducers()
    options = {"kernel": rjax.Linear(), "ridge": 0}
    turn = np.float32(ortho_group.rvs(40, random_state=0)[: carry[0].shape[1]])
    slowed = [
        step @ turn for step, n in zip(carry, [1, 3, 1, 2, 1, 1, 4], strict=True) for _ in range(n)
    ]
    same = calculus.compare_algorithms(x, (carry, y), (slowed, y), **options)
    assert same.distance < 1e-4
    # The first two steps have the same signature, so only rounding divides their four partners.
    assert same.costs[0, 1] < 1e-4
    assert np.add.reduceat(same.path.sum(1), [0, 2, 3, 4])[:3].tolist() == [4, 1, 2]

    different = calculus.compare_algorithms(x, (carry, y), (two_pass, y), **options)
    assert different.relative_distance > 0.1
    costs = np.asarray(different.costs)

    def pairings(s, t):
        if min(s, t) < 0 or s == t == 0:
            return [[costs[0, 0]]] if s == t == 0 else []
        return [
            [*p, costs[s, t]]
            for step in ((1, 1), (1, 0), (0, 1))
            for p in pairings(s - step[0], t - step[1])
        ]

    part = calculus.compare_algorithms(x, (carry[:4], y), (two_pass[:7], y), **options)
    close(part.distance, min(map(max, pairings(3, 6))))
    close((part.costs * part.path).sum(), min(map(sum, pairings(3, 6))))
    backwards = calculus.compare_algorithms(x, (carry, y), (carry[::-1], y), **options)
    assert backwards.relative_distance > 0.1


def test_the_distance_has_a_gradient_and_a_traced_nan_is_no_number():
    def both(h, scale):
        found = compare((H, Y), (h, Y * scale))
        return found.distance, found

    run = jax.jit(jax.value_and_grad(both, 1, has_aux=True))
    (distance, _), slope = run(H, 0.5)
    closed = jax.value_and_grad(lambda s: SIZE * (1 - s) / jnp.sqrt((1 + s**2) / 2))
    close([distance, slope], closed(0.5), 1e-4)
    (_, spoiled), _ = run(np.where(np.arange(N)[:, None] == 3, np.float32(np.nan), H), 0.5)
    assert not spoiled.converged
    assert np.isnan(
        [spoiled.routing_distance, spoiled.factored_distance, spoiled.similarity.cka]
    ).all()


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda: calculus.attribution(route()), "paths"),
        (lambda: calculus.truncate(route(), X, H, Y, keep=1), "paths"),
        (lambda: compare((H, Y), (H, -Y)), "aligned_R"),
        (lambda: calculus.compare_all(X, [(H, Y), (H, -Y)], k=3, **LINEAR), "distance"),
        (lambda: calculus.compare_algorithms(X, ([H], Y), ([H, H**3], Y), **LINEAR), "costs"),
        (
            lambda: calculus.block_mass(route(), X, Y, [X[:, :2], X[:, 2]], [Y[:, 0], Y[:, 1:]]),
            "shares",
        ),
        (lambda: calculus.ablate(route(), H, jnp.sin, encoder=0, draws=2), "modes"),
    ],
)
def test_pictures(make, shown):
    result = make()
    assert_drawn(result, getattr(result, shown))


BROKEN = np.where(np.arange(N)[:, None] == 7, np.float32(np.nan), Y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compare((H, Y), (H, Y[:, :2])), "different output spaces"),
        (lambda: compare((H, Y), (H[1:], Y)), "h of second has 199 rows"),
        (lambda: compare((H, Y), (H, BROKEN)), "y of second has NaN or infinity in row 7"),
        (lambda: compare(H, (H, Y)), "first must be a pair"),
        (lambda: calculus.compare_all(X, [(H, Y)]), "two or more"),
        (lambda: calculus.translate(X, H, (H, BROKEN)), "y of target has NaN or infinity in row 7"),
        (lambda: calculus.depth(X, [H, BROKEN], Y), r"hs\[1\] has NaN"),
        (lambda: calculus.depth(X, H, Y), "hs must be a list"),
        (lambda: calculus.truncate(route(), X, H, Y, keep=4), "keep is"),
        (lambda: calculus.truncate(route(), X[::-1], H, Y, keep=1), "x is not the rows"),
        (lambda: calculus.truncate(route(), X, H[::-1], Y, keep=1), "h is not the rows"),
        (lambda: calculus.observable_angles(route(), route(x=Y)), "another encoder"),
        (lambda: calculus.directions(route().summary, H), "one result of route"),
        (lambda: calculus.feature_profiles(route(), H), "either activations or directions"),
        (lambda: calculus.block_mass(route(), X, Y, [X[1:]], [Y]), r"inputs\[0\] must have 200"),
        (lambda: calculus.ablate(route(), H, jnp.sin, decoder=[3]), "modes are 0 to 2"),
        (lambda: calculus.ablate(route(), H, jnp.sin), "at least one mode"),
        (lambda: calculus.ablate(route(), H, lambda h: h[0], encoder=0), "must give 200 rows"),
        (lambda: calculus.persistence(X, H, Y, **LINEAR), "must have a bandwidth"),
        (lambda: calculus.persistence(X, H, Y, scales=[2, 1]), "positive and rising"),
        (
            lambda: rjax.stats.intervals(route(), X, H, Y, groups=np.arange(N) % 3),
            "count as only 3",
        ),
        (lambda: rjax.stats.intervals(route(), X, H, Y, level=90), "level must be"),
        (lambda: rjax.stats.cross_validate(X, H, Y, ridges=0.1), "ridges must be a list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
