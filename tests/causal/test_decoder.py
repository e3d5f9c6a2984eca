import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import rjax
from rjax import calculus, causal, stats
from tests import systems
from tests.compare import assert_gradient_matches, assert_same_routing

LINEAR = {"kernel": rjax.Linear(), "ridge": 0}


def network(n=150, width=6, outputs=2, dtype=np.float32):
    x, h, _ = systems.network(n, (3, width, 1), dtype=dtype)
    weights = np.random.default_rng(1).normal(size=(width, outputs)).astype(dtype) / width**0.5
    return x, h, lambda h: jnp.tanh(h @ weights)


def jacobians(downstream, h):
    return np.asarray(jax.vmap(jax.jacrev(lambda row: downstream(row[None])[0]))(h), float)


def by_hand(x, h, gradients, result):
    """τ and |R| from the definition, with smoothers written out in float64."""
    n, centering = len(h), np.eye(len(h)) - 1 / len(h)

    def whitened(name, view):
        gram = centering @ np.asarray(result.kernels[name](view), float) @ centering / n
        values, vectors = np.linalg.eigh(gram)
        values = values.clip(0)
        return vectors * np.sqrt(values / (values + float(getattr(result, name).ridge)))

    z, rows = whitened("h", h), gradients.reshape(-1, h.shape[1])
    moves = z.T @ (h - h.mean(0)) / np.sqrt(n)
    values, decoder = np.linalg.eigh(moves @ (rows.T @ rows / n) @ moves.T)
    encoder = np.linalg.svd(z.T @ whitened("x", x))[0]
    k1, k2 = result.R.shape
    return np.sqrt(values[::-1][:k2]), np.abs(encoder[:, :k1].T @ decoder[:, ::-1][:, :k2])


@pytest.mark.parametrize("ridge", [0, 0.3, rjax.Relative(0.01), None], ids=repr)
def test_a_linear_output_has_the_observed_tau_at_any_ridge(ridge, x64):
    x, h, _ = network(dtype=np.float64)
    weights = np.random.default_rng(2).normal(size=(6, 3))
    options = {"kernel": rjax.Linear(), "ridge": ridge, "k": 3, "covariates": x[:, 0]}
    options["weights"] = 1 + np.arange(150) % 3
    seen = rjax.route(x, h, h @ weights, **options)
    used = causal.route(x, h, lambda h: h @ weights, **options)
    assert (seen.kind, used.kind) == ("observed", "causal")
    assert_allclose(used.tau, seen.tau, rtol=0, atol=1e-13)
    assert_allclose(used.sigma, seen.sigma, rtol=0, atol=1e-13)
    assert_allclose(used.coverage.sum(), seen.coverage.sum(), rtol=0, atol=1e-9)
    assert not used.noise.any()


def test_an_invertible_map_of_h_changes_nothing(x64):
    x, h, downstream = network(dtype=np.float64)
    mix = np.random.default_rng(3).normal(size=(6, 6))
    plain = causal.route(x, h, downstream, k=3, **LINEAR)
    mixed = causal.route(x, h @ mix, lambda h: downstream(h @ np.linalg.inv(mix)), k=3, **LINEAR)
    rounding = np.finfo(float).eps * np.linalg.cond(np.cov((h @ mix).T))
    assert_allclose(mixed.tau, plain.tau, rtol=0, atol=rounding)
    assert_allclose(np.abs(mixed.R), np.abs(plain.R), rtol=0, atol=1e-9)


def test_a_skip_connection_and_a_product(engine):
    x = np.float32(systems.white(2000, 2))
    for downstream, observed, wanted, within in (
        (lambda h: jnp.stack([h[:, 0], x[:, 1]], 1), [1, 1], [1, 0], 1e-5),
        (lambda h: h[:, 0] * h[:, 1], [0, 0], [1, 1], 0.08),
    ):
        assert_allclose(rjax.route(x, x, downstream(x), k=2, **LINEAR).tau, observed, atol=within)
        assert_allclose(causal.route(x, x, downstream, k=2, **LINEAR).tau, wanted, atol=within)


def test_a_linear_system_has_its_hankel_singular_values(x64):
    rng, steps = np.random.default_rng(0), 60
    a, b, c = rng.normal(size=(4, 4)), rng.normal(size=4), rng.normal(size=4)
    a *= 0.6 / np.abs(np.linalg.eigvals(a)).max()
    powers = np.array([np.linalg.matrix_power(a, t) for t in range(steps)])
    past = systems.white(200, steps)
    found = causal.route(
        past,
        past @ (powers @ b),
        lambda h: h @ (c @ powers).T,
        metric="identity",
        cotangents=steps,
        k=4,
        **LINEAR,
    )
    gramians = (
        scipy.linalg.solve_discrete_lyapunov(m, np.outer(v, v)) for m, v in ((a, b), (a.T, c))
    )
    hankel = np.sort(np.sqrt(np.linalg.eigvals(np.matmul(*gramians)).real))[::-1]
    assert_allclose(found.tau, hankel, rtol=1e-7)


@pytest.mark.parametrize(
    ("width", "options"),
    [
        (6, {}),
        (200, {}),
        (6, {"kernel": rjax.Matern(1.5)}),
        (6, {"kernel": (rjax.RBF(), rjax.Standardized(rjax.RBF()) + rjax.Linear())}),
        (6, {"kernel": rjax.Polynomial(2)}),
        (6, {"kernel": rjax.Linear()}),
        (200, {"kernel": rjax.Linear()}),
        (6, {"method": rjax.Nystrom((149, 150))}),
        (200, {"method": rjax.Nystrom((149, 150))}),
    ],
    ids=repr,
)
def test_every_kernel_and_solver_gives_the_definition(width, options):
    x, h, downstream = network(width=width)
    found = causal.route(x, h, downstream, metric="identity", k=(3, 2), **options)
    tau, overlaps = by_hand(x, h, jacobians(downstream, h), found)
    assert found.converged
    assert_allclose(found.tau, tau, rtol=2e-4)
    assert_allclose(np.abs(found.R), overlaps, atol=5e-3)
    scores = found.scores(h=h)
    assert_allclose(np.mean(scores.v * scores.w_tilde, 0), tau, rtol=1e-3)
    given = causal.route(x, h, gradients=jacobians(downstream, h), k=(3, 2), **options)
    assert_same_routing(given, found)


def test_approximations_and_labels_give_the_exact_answer():
    x, h, downstream = network(600)
    exact = causal.route(x, h, downstream, k=2)
    assert_same_routing(
        causal.route(x, h, downstream, k=2, method=rjax.Nystrom(300)), exact, 3e-3, 2e-2
    )
    assert_allclose(
        causal.route(x, h, downstream, k=2, method=rjax.Fourier(590)).tau, exact.tau, rtol=0.02
    )
    codes = np.float32(h[:, :2] > 0)
    found = causal.route(
        x,
        codes,
        lambda h: h @ jnp.array([1.0, 2.0]),
        k=2,
        kernel=(rjax.RBF(), rjax.Delta()),
        ridge=1e-4,
    )
    assert_allclose(found.tau, [1, 0], atol=2e-3)


def attention(h):
    scores = jnp.where(np.tri(h.shape[1], dtype=bool), h @ h.swapaxes(1, 2) / 3, -np.inf)
    return (jax.nn.softmax(scores) @ h)[..., :3]


@pytest.mark.parametrize("case", ["wide", "logits", "attention", "pooled"])
def test_random_cotangents_are_unbiased_and_say_their_noise(case):
    x, h, wide = network(240, outputs=40)
    downstream, metric = {
        "wide": (wide, "identity"),
        "logits": (lambda h: 4 * wide(h), "logits"),
        "attention": (attention, "identity"),
        "pooled": (lambda h: wide(h.mean(1)), "identity"),
    }[case]
    if case in ("attention", "pooled"):
        x, h = x.reshape(40, 6, 3), h.reshape(40, 6, 6)
    y = downstream(h)
    whole = np.asarray(jax.jacfwd(downstream)(h), float).reshape(-1, y.shape[-1], 240, 6)
    if case == "logits":
        p = np.asarray(jax.nn.softmax(y), float)[..., None, None]
        whole = np.sqrt(p) * (whole - np.sum(p * whole, 1, keepdims=True))
    moment = np.einsum("ocni,ocnj->ij", whole, whole) / 240
    exact = np.sqrt(scipy.linalg.eigvals(moment @ np.cov(h.reshape(240, 6).T, bias=True)).real)
    exact, options = np.sort(exact)[::-1][:3], {"metric": metric, "k": 3, **LINEAR}
    draws = [
        causal.route(x, h, downstream, cotangents=1, key=jax.random.key(i), **options)
        for i in range(40)
    ]
    totals = np.array([r.decoder.total for r in draws])
    assert (
        abs(totals.mean() - np.trace(moment @ np.cov(h.reshape(240, 6).T, bias=True)))
        < 3 * totals.std() / 40**0.5
    )
    error = np.sqrt(np.mean([(r.tau - exact) ** 2 for r in draws], 0))
    ratio = np.mean([r.noise for r in draws], 0) / error
    assert ((ratio > 0.8) & (ratio < 4)).all(), ratio
    full = causal.route(x, h, downstream, cotangents=y.shape[-1], **options)
    assert bool(full.noise.any()) == (case == "attention")
    if case != "attention":
        assert_allclose(full.tau, exact, rtol=1e-4)


def test_half_of_tau_squared_is_a_divergence_in_nats(x64):
    x, h, wide = network(outputs=5, dtype=np.float64)
    masked = np.array([0, 0, 0, 0, -np.inf])
    found = causal.route(x, h, lambda h: 3 * wide(h) + masked, metric="logits", k=1, **LINEAR)
    step = 1e-4 * np.asarray(calculus.directions(found, h).decoder_patterns[:, 0])
    before, after = (jax.nn.log_softmax(3 * wide(each)[:, :4]) for each in (h, h + step))
    assert_allclose(
        (jnp.exp(before) * (before - after)).sum(1).mean() / 1e-8, found.tau[0] ** 2 / 2, rtol=1e-3
    )


def test_a_matrix_is_the_metric_of_the_output():
    x, h, downstream = network()
    root = np.float32([[2, 0], [1, 0.5]])
    found = causal.route(x, h, downstream, metric=root @ root.T, k=2)
    assert_same_routing(
        found, causal.route(x, h, lambda h: downstream(h) @ root, metric="identity", k=2)
    )


@pytest.mark.parametrize("options", [{}, LINEAR, {"method": rjax.Nystrom(20)}], ids=repr)
def test_tau_follows_the_size_of_the_gradients_down_to_zero(options):
    x, h, downstream = network()
    rows = np.float32(jacobians(downstream, h))
    plain = causal.route(x, h, gradients=rows, k=2, **options)
    for size in (1e-8, 1e6):
        assert_allclose(
            causal.route(x, h, gradients=size * rows, k=2, **options).tau / size,
            plain.tau,
            rtol=1e-4,
        )
    for given in (
        {"gradients": 0 * h},
        {"gradients": 1e-30 * h},
        {"downstream": lambda h: x + 0 * h[:, :3]},
    ):
        found = causal.route(x, h, k=2, **given, **options)
        assert found.converged
        assert not np.any([found.tau, found.noise, *found.R])


def test_a_loud_direction_that_is_never_read_is_no_mode():
    rng = np.random.default_rng(0)
    x, turn = rng.normal(size=(3000, 8)), np.linalg.qr(rng.normal(size=(8, 8)))[0]
    h, weights = np.float32(x * [30, 1, 1, 1, 1, 1, 1, 1] @ turn), np.float32(turn[1])
    assert_allclose(
        causal.route(x, h, lambda h: h @ weights, k=3, **LINEAR).tau, [1, 0, 0], atol=1e-3
    )


def test_padding_changes_nothing(engine):
    x, h, downstream = network(120)
    real = np.arange(6) < np.random.default_rng(0).integers(2, 7, (20, 1))
    padded = [np.where(real[..., None], view.reshape(20, 6, -1), np.nan) for view in (x, h)]
    wanted = causal.route(x[real.ravel()], h[real.ravel()], downstream, k=2, kernel=rjax.Linear())
    for mask in (real, None):
        assert_same_routing(
            causal.route(*padded, downstream, k=2, kernel=rjax.Linear(), mask=mask), wanted
        )


@pytest.mark.parametrize("options", [{}, {"method": rjax.Nystrom(12)}, LINEAR], ids=repr)
def test_under_jit_and_grad_in_the_models_parameters(options, x64):
    x = np.random.default_rng(0).normal(size=(40, 3))
    point = [
        np.random.default_rng(i).normal(size=shape) / 2 for i, shape in enumerate([(3, 4), (4, 3)])
    ]

    def losses(weights):
        h = jnp.tanh(x @ weights[0])
        r = causal.route(x, h, lambda h: jnp.sin(h @ weights[1]), k=2, **options)
        return jnp.concatenate([r.tau, r.R.ravel()])

    assert_allclose(jax.jit(losses)(point), losses(point), atol=1e-8)
    assert_gradient_matches(jax.jit(losses), point)


def test_vmap_and_a_gradient_at_a_tie_and_above_the_rank():
    x = np.float32(systems.white(50, 3))

    def total(scale):
        found = causal.route(x, x, lambda h: scale * h[:, :2], metric="identity", k=3, **LINEAR)
        return found.tau.sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(jnp.array([1.0, 3.0]))
    assert_allclose([values, slopes], [[2, 6], [2, 2]], rtol=1e-4)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        jax.eval_shape(jax.grad(jax.grad(total)), 1.0)
    spoiled = jax.jit(lambda h: causal.route(x, h, jnp.log, k=1, **LINEAR))(x)
    assert np.isnan(spoiled.tau).all()
    assert not spoiled.converged


@pytest.mark.parametrize("method", [None, rjax.Nystrom(20)], ids=repr)
def test_each_cell_of_a_sweep_is_the_single_call(method):
    x, h, downstream = network()
    hs = {"all": h, "some": h[:, :4] ** 2}
    given = {"all": causal.gradients(h, downstream), "some": np.cos(h[:, :4])}
    swept = rjax.sweep(
        x, hs, gradients=given, scales=[1, 2], ridges=[0.01, 0.1], k=2, method=method
    )
    assert swept.kind == "causal"
    for place, name in enumerate(hs):
        kernel = rjax.RBF(), rjax.RBF(scale=2)
        one = causal.route(
            x, hs[name], gradients=given[name], k=2, kernel=kernel, ridge=0.1, method=method
        )
        assert_same_routing(swept.cell(place, 1, 1), one)
        assert_allclose(swept.noise[place, 1, 1], one.noise, rtol=1e-3)


def test_a_stream_of_several_layers_resumes_and_equals_the_single_calls(tmp_path):
    x, h, downstream = network(9000)
    hs, given = (
        {"a": h, "b": h[:, :2]},
        {"a": causal.gradients(h, downstream), "b": np.cos(h[:, :2])},
    )
    whole = {"x": x, "h": hs, "gradients": given, "covariates": x[:, 0]}
    batches = [jax.tree.map(lambda a, i=i: a[i : i + 1000], whole) for i in range(0, 9000, 1000)]
    options = {"k": 2, "kernel": rjax.Linear(), "sample": rjax.stream.sample(batches, rows=500)}
    rjax.route_stream(batches[:5], checkpoint=tmp_path / "state", **options)
    found = rjax.route_stream(batches, checkpoint=tmp_path / "state", **options)
    for name in hs:
        one = causal.route(
            x, hs[name], gradients=given[name], k=2, kernel=rjax.Linear(), covariates=x[:, 0]
        )
        assert_same_routing(found[name, "gradients"], one)
        assert_allclose(found[name, "gradients"].noise, one.noise, rtol=1e-3)
    state = rjax.stream.init(x, h, gradients=given["a"], method=rjax.Nystrom(30))
    streamed = rjax.stream.finalize(rjax.stream.update(state, x, h, gradients=given["a"]), k=2)
    assert_same_routing(
        streamed, causal.route(x, h, gradients=given["a"], k=2, method=rjax.Nystrom(30))
    )


def test_it_is_saved_truncated_and_read_as_any_routing(tmp_path):
    x, h, downstream = network()
    rjax.save(
        tmp_path / "r", found := causal.route(x, h, downstream, k=(6, 6), kernel=rjax.Linear())
    )
    loaded = rjax.load(tmp_path / "r")
    assert repr(loaded) == repr(found)
    cut = calculus.truncate(loaded, x, h, downstream, keep=(3, 6))
    assert_allclose(cut.norm, np.linalg.norm(cut.paths), rtol=1e-4)
    assert (
        calculus.top_rows(loaded, h=h).highest.w_tilde[0, 0]
        == found.scores(h=h).w_tilde[:, 0].argmax()
    )
    assert calculus.feature_profiles(loaded, h, directions=np.eye(6)).to_output.min() > 0
    again = rjax.observe(loaded, h, downstream(h), kernel=rjax.Linear())
    assert_same_routing(again, rjax.route(x, h, downstream(h), k=6, kernel=rjax.Linear()))


def test_intervals_cover_the_population_tau():
    def downstream(h):
        return h**2 * jnp.array([1.0, 0.5])

    covered = []
    for seed in range(60):
        h = np.random.default_rng(seed).normal(size=(300, 2)).astype(np.float32)
        found = causal.route(h, h, downstream, metric="identity", k=(1, 2), **LINEAR)
        low, high = stats.intervals(found, h, h, downstream, resamples=12).tau
        covered.append((low < np.array([2, 1])) & (np.array([2, 1]) < high))
        assert (high - low < 1).all()
    assert np.mean(covered) > 0.85


def test_what_does_not_apply_says_so():
    x, h, downstream = network()
    found, y = causal.route(x, h, downstream, k=2), downstream(h)
    for call in (
        lambda: found.scores(y=y),
        lambda: rjax.evaluate(found, x, h, y),
        lambda: rjax.stream.evaluate(found, [(x, h, y)]),
        lambda: calculus.compose(found, x, h, y, y),
        lambda: calculus.block_mass(found, x, y, [x], [y]),
        lambda: stats.perturbation_bounds(found),
    ):
        with pytest.raises(ValueError, match="does not apply to a causal routing"):
            call()
    for other in (y, None, lambda h: downstream(h) ** 3):
        with pytest.raises(ValueError, match="needs the downstream that it was fitted with"):
            stats.intervals(found, x, h, other)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"downstream": lambda h: np.tanh(h)}, "not differentiable by JAX"),
        ({"downstream": lambda h: h.argmax(1)}, "int32, which is not differentiable"),
        ({"downstream": jnp.round}, "gradient is 0 in every row"),
        ({"downstream": lambda h: h[1:]}, r"must give 150 rows, as h has, not \(149, 6\)"),
        ({"downstream": lambda h: h.sum()}, "must give 150 rows"),
        ({"downstream": lambda h: (h, h)}, "one array, not a tuple"),
        ({"downstream": lambda h: h.at[7].set(np.nan)}, "downstream has NaN or infinity in row 7"),
        ({"downstream": lambda h: jnp.sqrt(h - h)}, "gradient, has NaN or infinity in row 0"),
        ({"downstream": lambda h: h.at[7].add(np.nan), "metric": "logits"}, "NaN.* in row 7"),
        ({"downstream": lambda h: h[:, 0], "metric": "logits"}, "two or more classes"),
        ({"downstream": jnp.sin, "metric": "fisher"}, "metric must be"),
        ({"downstream": jnp.sin, "metric": np.eye(2)}, "has 6 columns"),
        ({"downstream": jnp.sin, "metric": -np.eye(6)}, "positive definite"),
        ({"downstream": np.ones((150, 2))}, "must be a function"),
        ({"gradients": np.ones((150, 12))}, "must have the shape of h"),
        ({"gradients": np.full((150, 6), np.inf)}, "gradients has NaN or infinity in row 0"),
        ({"gradients": np.ones((150, 6)), "metric": "logits"}, "need downstream"),
        ({}, "give either"),
    ],
)
def test_bad_input_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        causal.route(*network()[:2], **given)
