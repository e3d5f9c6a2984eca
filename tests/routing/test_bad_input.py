import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rjax
from tests import systems

X, H, Y = systems.network(60)
LABELS = np.arange(60) % 3


def replaced(array, row, value):
    array = np.array(array)
    array[row] = value
    return array


STATIC = [
    ({"h": H[:-1]}, "h has 59 rows, but x has 60"),
    ({"h": H.reshape(6, 10, 6)}, r"h must have shape \(N, d\)"),
    ({"y": Y[:, :0]}, "y must have shape"),
    ({"x": X[:1], "h": H[:1], "y": Y[:1]}, "x has 1 rows"),
    ({"y": Y.astype(complex)}, "y must hold real numbers"),
    ({"y": np.array(["a"] * 60)}, "y must hold real numbers"),
    ({"y": np.ma.masked_greater(Y, 0)}, "y has masked entries"),
    ({"k": 0}, "k must be"),
    ({"k": 2.0}, "k must be"),
    ({"k": (1, 2, 3)}, "k must be"),
    ({"kernel": "rbf"}, "kernel must be a kernel"),
    ({"kernel": rjax.RBF}, "kernel must be a kernel"),
    ({"kernel": (rjax.RBF(), rjax.RBF())}, "kernel must be one value, or one for each"),
    ({"kernel": rjax.Kernel(jnp.multiply)}, "kernel: fn must return a scalar"),
    ({"ridge": 0}, "ridge 0 on x needs finite features"),
    ({"ridge": 0, "kernel": rjax.Polynomial(40)}, "ridge 0 on h needs its 9,366,818 features"),
    ({"ridge": np.ones(3)}, "ridge on x must be one number"),
    ({"method": "nystrom"}, "method must be"),
    ({"method": rjax.Nystrom((8, 8))}, "method must have one m"),
    ({"method": rjax.Fourier(8), "kernel": rjax.Delta()}, "Fourier cannot serve Delta"),
    ({"method": rjax.Fourier(8), "kernel": rjax.RBF() + rjax.Hamming()}, "Fourier cannot serve"),
    ({"weights": np.ones(5)}, "weights must have shape"),
    ({"key": 3}, "key must be"),
]
VALUES = [
    ({"h": replaced(H, 17, np.nan)}, "h has NaN or infinity in row 17"),
    ({"y": jnp.asarray(replaced(Y, [41, 50], np.inf))}, "y has NaN or infinity in row 41"),
    ({"weights": replaced(np.ones(60), 5, -1)}, "weights has a negative value in row 5"),
    ({"weights": replaced(np.ones(60), 6, np.nan)}, "weights has NaN or infinity in row 6"),
    ({"weights": np.zeros(60)}, "weights are all zero"),
    ({"ridge": (1e-3, -1e-3, 1e-3)}, "ridge on h must be finite and not negative"),
    ({"ridge": rjax.Relative(np.nan)}, "ridge on x must be finite"),
    ({"kernel": rjax.RBF(-1.0)}, "bandwidth of the kernel on x must be finite and positive"),
    ({"kernel": rjax.RBF(scale=0.0)}, "scale of the kernel on x"),
    ({"x": LABELS, "kernel": (rjax.Delta(2), rjax.RBF(), rjax.RBF())}, "x has a label.*row 2"),
    ({"h": H * np.float32(1e20)}, "spread of h"),
    ({"h": H * np.float32(1e-25)}, "spread of h"),
    ({"h": np.float64(H) * 1e-60}, "spread of h"),
    ({"x": LABELS << 32, "kernel": rjax.Delta()}, "x has labels that do not fit int32"),
    ({"x": LABELS + 1e12, "kernel": rjax.Delta()}, "x has labels that do not fit float32"),
]


def call(changes):
    return rjax.route(**{"x": X, "h": H, "y": Y, "k": 2} | changes)


@pytest.mark.parametrize(
    ("changes", "message"), STATIC + VALUES, ids=[m for _, m in STATIC + VALUES]
)
def test_a_concrete_mistake_is_named_even_under_jit(changes, message):
    with pytest.raises(ValueError, match=message):
        call(changes)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: call(changes).sigma)()


def test_a_traced_shape_is_named():
    with pytest.raises(ValueError, match="y has 10 rows"):
        jax.jit(rjax.route)(X, H, Y[:10])


@pytest.mark.parametrize(
    "make",
    [
        lambda: rjax.Matern(2.0),
        lambda: rjax.Polynomial(0),
        lambda: rjax.Delta(0),
        lambda: rjax.Nystrom(0),
        lambda: rjax.Standardized(rjax.Delta()),
        lambda: rjax.Whitened(rjax.RBF),
        lambda: rjax.Kernel(3),
    ],
)
def test_a_bad_static_option_is_refused_when_made(make):
    with pytest.raises(ValueError, match=r"^(kernel|method): "):
        make()


@pytest.mark.parametrize("method", [None, rjax.Nystrom(16)], ids=repr)
def test_a_traced_bad_value_gives_nan_and_spares_its_neighbours(method):
    def fit(h, weights, ridge, bandwidth):
        r = rjax.route(
            X, h, Y, k=2, kernel=rjax.RBF(bandwidth), ridge=ridge, weights=weights, method=method
        )
        return r.sigma.sum(), (r.summary, r.scores(y=Y).v)

    ones = np.ones(60, np.float32)
    cases = [
        (H, ones, 1e-2, 2.0),
        (replaced(H, 3, np.nan), ones, 1e-2, 2.0),
        (replaced(H, 3, np.inf), ones, 1e-2, 2.0),
        (H, replaced(ones, 3, -0.01), 1e-2, 2.0),
        (H, 0 * ones, 1e-2, 2.0),
        (H, ones, -1e-6, 2.0),
        (H, ones, 1e-2, -2.0),
        (H, ones, 0.0, 2.0),
    ]
    batch = (np.stack(column) for column in zip(*cases, strict=True))
    gradient, (summary, scores) = jax.vmap(jax.grad(fit, has_aux=True))(*batch)
    assert summary.converged.tolist() == [True] + [False] * 7
    for values in (
        summary.sigma,
        summary.R,
        summary.tau,
        summary.principal_angles,
        scores,
        gradient,
    ):
        assert np.isfinite(values[0]).all()
        assert np.isnan(values[1:]).all()


def test_a_kernel_that_is_not_positive_is_named():
    with pytest.raises(ValueError, match="not positive semi-definite"):
        call({"kernel": rjax.Kernel(lambda a, b: jnp.cos(3 * jnp.sum((a - b) ** 2)))})


def test_a_job_too_large_for_memory_is_refused():
    rows = np.arange(1_000_000, dtype=np.float32)
    with pytest.raises(MemoryError, match="Nystrom"):
        rjax.route(rows, rows, rows, method=rjax.Exact())


def test_the_first_bad_row_is_found_across_batches():
    rows = replaced(np.arange(10_001, dtype=np.float32), [9_000, 10_000], np.nan)
    with pytest.raises(ValueError, match="a has NaN or infinity in row 9000"):
        rjax.cca(rows, rows)


def test_the_building_blocks_give_nan_gradients_for_a_traced_bad_value():
    def strength(gram, ridge):
        return rjax.route_grams(gram, gram, gram, k=1, ridge=ridge).sigma[0]

    def dimension(rows, ridge):
        return rjax.whiten(rows, kernel=rjax.Linear(), ridge=ridge).effective_dimension

    assert np.isnan(jax.jit(jax.grad(strength))(X @ X.T, -1e-6)).all()
    assert np.isnan(jax.jit(jax.grad(dimension))(X, -1e-6)).all()
