"""Ablation of modes: remove them from H, or keep only them, against random directions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import is_torch_array
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float

from rjax.calculus.directions import numeric_rows
from rjax.inputs.arguments import Valid, as_array, checked_key, require, require_all, require_count
from rjax.inputs.rows import Rows
from rjax.inputs.tables import in_order, plain
from rjax.inputs.views import require_finite
from rjax.kernels.wrappers import FittedKernel
from rjax.numerics import factorize, linalg
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.devices import as_floats, beside, to_host
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.numerics.whitening import whitening
from rjax.routing.covariates import covariate_basis, regress_out
from rjax.routing.fitted_rows import any_scores, checked_routing
from rjax.routing.results import Routing
from rjax.sites import edits
from rjax.sites.downstream import Downstream, Rest
from rjax.stats.regression import center


@pytree
class Ablation:
    """The measure of the model's output, after each change to H.

    Attributes:
        intact: With H as it is.
        modes: With the modes taken out, or kept alone.
        isotropic: The same for as many random directions of H, a row for each draw.
        whitened: The same for random directions of H once whitened with the routing's relative
            ridge. Like the modes, they favour what varies and take all that correlates with them.
        moved: The share of H's variance that changed, for the modes and on average for each
            control. A control that moved far less says little.
        outputs: The model's output for `modes`.
    """

    intact: Any
    modes: Any
    isotropic: Any
    whitened: Any
    moved: Float[Array, " 3"]
    outputs: Array

    __repr__ = showing("intact", "modes", "isotropic", "whitened", "moved")


def ablate(
    routing: Routing,
    h: ArrayLike,
    downstream: Downstream,
    *,
    encoder: Sequence[int] | ArrayLike = (),
    decoder: Sequence[int] | ArrayLike = (),
    keep: bool = False,
    measure: Callable[[Array], Any] | None = None,
    draws: int = 16,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    covariates: Any = None,
    key: Array | None = None,
) -> Ablation:
    """Ablate modes: regress them out of H, run the rest of the model, and measure its output.

    That removes all that correlates with a mode, so damage does not show that the model reads the
    mode itself. `causal.effects` holds the other variables fixed.

    Args:
        routing: A result of `route`.
        h: Any rows of H.
        downstream: Maps all those rows, shaped as `h` is, to their outputs. It is written in JAX,
            or in PyTorch if `h` is a tensor; then `measure` gets tensors too.
        encoder, decoder: The modes wⱼ and w̃ₖ to use, counted from 0. Or a (k, m) matrix of
            floats, whose columns mix them: nearly tied modes seldom hold one feature each.
        keep: Keep only the modes' part of H, with its mean and what the covariates explain.
        measure: Maps the outputs of the real rows, flattened, to numbers. None is the share of the
            intact outputs' variance that is still reproduced.
        draws: The number of random controls of each kind.
        mask, weights, covariates: Those of these rows. The fitted rows keep their own by default.
        key: Chooses the random controls. None is a fixed key.

    Returns:
        An `Ablation`: the measure with H `intact`, with the `modes` ablated, and for each control.

    Example:
        Y is the second column of H, so nothing is left without that mode.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> h, y = x * [3, 1], x * [0, 1]
        >>> r = rjax.route(x, h, y, k=2, kernel=rjax.Linear())
        >>> a = rjax.calculus.ablate(r, h, lambda h: h * np.array([0, 1]), encoder=[1], draws=2)
        >>> print(a.intact, a.modes < 0.05)
        1.0 True
    """
    scores, checked = any_scores(checked_routing(routing), {"h": h}, mask, weights, covariates)
    shares, covariates = checked.all_shares(), checked.covariates
    rows = numeric_rows(routing, checked)
    picked = [_pick("encoder", encoder, scores.w), _pick("decoder", decoder, scores.w_tilde)]
    modes = jnp.hstack([columns for columns, _ in picked])
    if not modes.shape[1]:
        raise ValueError("give at least one mode, in encoder or decoder")
    keys = jax.random.split(checked_key(key), (2, require_count("draws", draws)))
    edited = _Edited(downstream, h, checked, routing.kernels["h"])
    intact = edited.outputs(jnp.zeros_like(rows))
    valid = require(jnp.isfinite(intact).all(), "downstream gives NaN or infinity on h")
    if measure is None:
        valid &= require(
            (intact != intact[0]).any(), "downstream gives the same output for every row"
        )
    measure = _reproduced(intact, shares) if measure is None else edited.adapted(measure)
    rho = routing.h.relative_ridge
    centered, basis, white = _prepare(rows, modes, covariates, shares, rho)
    spanned = basis.any(0).sum()  # a control has only as many directions as the modes really span

    def change(part: Array) -> tuple[Array, Array]:
        removed = centered - part if keep else part
        moved, total = (matmul(shares, jnp.sum(a**2, 1)) for a in (removed, centered))
        return edited.outputs(-removed), moved * linalg.safe_reciprocal(total)

    def explained_by(basis: Array) -> Array:
        return matmul(basis, matmul(basis.T * shares, centered))

    def random(key: Array) -> Array:
        vectors = jax.random.normal(key, (rows.shape[1], modes.shape[1]), rows.dtype)
        vectors = factorize.orthonormalize(vectors)
        return vectors * (jnp.arange(vectors.shape[1]) < spanned)

    def controls(keys: Array) -> list[tuple[Any, Array]]:
        vectors = random(keys[0])
        parts = (
            matmul(matmul(centered, vectors), vectors.T),
            explained_by(covariate_basis(matmul(white, random(keys[1])), shares)),
        )
        return [(measure(outputs), moved) for outputs, moved in map(change, parts)]

    outputs, moved = change(explained_by(basis))
    isotropic, whitened = edited.each(controls, keys.T)
    moved = jnp.stack([moved, isotropic[1].mean(), whitened[1].mean()])
    restore = checked.layout.restore  # pyright: ignore
    result = Ablation(
        measure(intact), measure(outputs), isotropic[0], whitened[0], moved, restore(outputs)
    )
    return nan_unless(valid & picked[0][1] & picked[1][1] & jnp.isfinite(modes).all(), result)


class _Edited:
    """The rest of the model, run on all of H with an edit that adds to its checked rows."""

    def __init__(self, downstream: Downstream, h: Any, rows: Rows, kernel: FittedKernel) -> None:
        assert rows.layout is not None
        self._layout = rows.layout
        if not is_torch_array(h):
            h = jnp.asarray(in_order("h", h, plain("h", h), kernel.columns), rows.dtype)
        self.rest = Rest(h.reshape(*self._layout.shape, -1), downstream)

    def outputs(self, change: Array) -> Array:
        """Return the outputs of the real rows."""
        layout, edit = self._layout, edits.add(self._layout.restore(change))
        outputs = self.rest(edit(self.rest.states))
        outputs = jnp.asarray(to_host(outputs) if self.rest.is_torch else outputs)
        if outputs.shape[: len(layout.shape)] != layout.shape:
            wanted = " × ".join(map(str, layout.shape))
            raise ValueError(f"downstream must give {wanted} rows, as h has, not {outputs.shape}")
        flat = outputs.reshape(layout.size, *outputs.shape[len(layout.shape) :])
        return layout.checked_rows_of("", flat)

    def adapted(self, measure: Callable[[Any], Any]) -> Callable[[Array], Any]:
        """Return a user's measure, which takes and gives tensors if `h` was one."""
        if not self.rest.is_torch:
            return measure
        like = as_floats(self.rest.states[:0])
        return lambda outputs: jax.tree.map(
            lambda value: jnp.asarray(plain("measure", value)), measure(beside(outputs, like))
        )

    def each(self, function: Callable[[Array], Any], keys: Array) -> Any:
        """Stack a function's results over keys. PyTorch takes them in turn."""
        if not self.rest.is_torch:
            return lax.map(function, keys)
        return jax.tree.map(lambda *parts: jnp.stack(parts), *map(function, keys))


def _pick(name: str, chosen: Any, scores: Array) -> tuple[Array, Valid]:
    places, count = as_array(name, chosen), scores.shape[1]
    if places.ndim == 2 and len(places) == count and jnp.issubdtype(places.dtype, jnp.floating):
        mixing = jnp.asarray(places, scores.dtype)
        return matmul(scores, mixing), require_finite(name, mixing)
    places = places.reshape(-1)
    if places.size and not jnp.issubdtype(places.dtype, jnp.integer):
        raise ValueError(
            f"{name} must hold the numbers of modes, or be floats of shape ({count}, m)"
        )
    message = f"{name}{{place}} is {{value}}, but the modes are 0 to {count - 1}"
    valid = require_all((places >= 0) & (places < count), places, message)
    return scores[:, places.astype(np.int32)], valid


def _reproduced(intact: Array, shares: Array) -> Callable[[Array], Array]:
    table = intact.reshape(len(shares), -1).astype(shares.dtype)
    variance = matmul(shares, jnp.sum(center(table, shares) ** 2, 1))
    return lambda outputs: (
        1 - matmul(shares, jnp.sum((outputs.reshape(table.shape) - table) ** 2, 1)) / variance
    )


@jax.jit
def _prepare(
    rows: Array, modes: Array, covariates: Array | None, shares: Array, rho: Array
) -> tuple[Array, Array, Array]:
    centered = regress_out(center(rows, shares), covariates, shares)
    covariance = matmul(centered.T * shares, centered)
    whitener = whitening(covariance, rho * jnp.trace(covariance)).matrix
    return centered, covariate_basis(modes, shares), matmul(centered, whitener)
