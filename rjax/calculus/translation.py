"""Translation of one system's hidden state into another's, scored on held-out rows."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.systems import as_system
from rjax.inputs.arguments import checked_ranks
from rjax.kernels.dot import Linear
from rjax.numerics import linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, showing
from rjax.routing.landmarks import Pairs, refined
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    RidgeOption,
    checked_options,
)
from rjax.routing.whitened import PairScores, WhitenedView, pair_modes, regression, whiten_as
from rjax.stats.correlation import correlations
from rjax.stats.regression import center
from rjax.stats.splits import hold_out


@pytree
class Translation:
    """How well a source H serves the output Y′ of a target H′. T is the regression of H′ on H.

    All but `R` and `native_R` are measured on held-out rows. A mode that is constant there gets 0.

    Attributes:
        from_input, from_hidden, from_translated: The canonical correlations with Y′ of X, of H,
            and of the target's decoder modes as read from T(H).
        native: The correlation of each of the target's decoder modes with its own output mode.
        stitched: The same, with the decoder mode read from T(H). Nothing is refitted.
        R: wᵀ T w̃′, from the source's encoder modes to the target's decoder modes.
        held_out_R: The same covariances, on held-out rows.
        native_R: `R` with the target as its own source, in this source's encoder modes. The ridge
            shrinks T, so this is the fair baseline, and smaller than the R of `route`.
    """

    from_input: Float[Array, " k2"]
    from_hidden: Float[Array, " k2"]
    from_translated: Float[Array, " k2"]
    native: Float[Array, " k2"]
    stitched: Float[Array, " k2"]
    R: Float[Array, "k1 k2"]
    held_out_R: Float[Array, "k1 k2"]
    native_R: Float[Array, "k1 k2"]
    converged: Bool[Array, ""]

    __repr__ = showing("encoder_gap", "translation_gap", "native", "stitched", "R", "converged")

    @property
    def encoder_gap(self) -> Float[Array, " k2"]:
        """Correlation with Y′ that X has and H lost. Negative where H makes Y′ easier to read."""
        return self.from_input - self.from_hidden

    @property
    def translation_gap(self) -> Float[Array, " k2"]:
        """Correlation with Y′ that H has and the target's decoder modes do not carry."""
        return self.from_hidden - self.from_translated


@eager
def translate(
    x: ArrayLike,
    h: ArrayLike,
    target: tuple[ArrayLike, ArrayLike],
    *,
    groups: Any = None,
    shifts: bool = False,
    held_out: float = 0.5,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Translation:
    """Regress a target system's hidden state on `h`, and test whether `h` can stand in for it.

    Args:
        x: The inputs that both systems were run on.
        h: The source system's hidden state on those rows.
        target: The pair (h′, y′) of the other system, on those rows.
        groups, shifts, held_out: As for `validate`.
        k, kernel, ridge, method, mask, weights, key: As for `validate`. The kernel and the ridge
            for H serve both hidden states.

    Returns:
        A `Translation`: the `native` and the `stitched` held-out correlations with y′, the gaps
        that show where the translation loses, and the `R` from the source to the target.

    Example:
        The source holds only the first of the two inputs that the target passes on.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> t = rjax.calculus.translate(x, x * [1, 0], (x * [3, 1], x), k=2, kernel=rjax.Linear())
        >>> print(t.native > 0.9, t.stitched > 0.9)
        [ True  True] [ True False]
    """
    (k1, k2), (other, y) = checked_ranks(k), as_system("target", target)
    options, roles = checked_options(kernel, ridge, method, key), "xhhy"
    views = {"x": x, "h": h, "h of target": other, "y of target": y}
    rows = options.read(views, mask=mask, weights=weights, groups=groups)
    _, fitted, tested = hold_out(rows, options.seed, shifts, held_out)

    def solve(options: Options) -> tuple[list[WhitenedView], list[PairScores]]:
        found = [whiten_as(fitted, options, *view) for view in zip(roles, views, strict=True)]
        sides = (0, 1, k1), (0, 2, k1), (3, 2, k2)
        return found, [
            pair_modes(found[outer], found[inner], count) for outer, inner, count in sides
        ]

    def pairs_of(found: tuple[list[WhitenedView], list[PairScores]]) -> Pairs:
        return list(zip(("xh", "xh", "yh"), (pair.diagnostics for pair in found[1]), strict=True))

    whitened, (encoder, own_encoder, decoder) = refined(solve, fitted, options, pairs_of)
    inputs, source, hidden, outputs = whitened
    new_x, new_source, new_hidden, new_y = (tested.views[name] for name in views)

    def extend(view: WhitenedView, columns: Array, new: Array) -> Array:
        return regression(view, columns).score(new)

    root = linalg.safe_reciprocal(linalg.safe_sqrt(source.weights))[:, None]
    name = "the translated state"
    state = fitted.with_view(name, source.smooth(decoder.inner * root), None)
    translated = whiten_as(state, options.using("h", Linear(), 0), "h", name)
    new_translated = extend(source, decoder.inner, new_source)

    pairs, scores = [encoder, own_encoder, decoder], []
    for view, new in ((inputs, new_x), (source, new_source), (translated, new_translated)):
        pairs.append(pair := pair_modes(outputs, view, k2))
        scores.append((extend(outputs, pair.inner, new_y), extend(view, pair.outer, new)))
    v, w_tilde = extend(outputs, decoder.inner, new_y), extend(hidden, decoder.outer, new_hidden)
    scores += [(v, w_tilde), (v, new_translated)]

    flags = [pair.diagnostics.converged & ~pair.diagnostics.too_few_landmarks for pair in pairs]
    flags += [view.diagnostics.resolved for view in whitened]
    w = extend(source, encoder.outer, new_source)
    return _summarize(pairs[:3], scores, w, tested.all_shares(), flags, tested.valid)


@compiled()
def _summarize(
    pairs: list[PairScores],
    scores: list[tuple[Array, Array]],
    w: Array,
    shares: Array,
    flags: list[Array],
    valid: Array | bool,
) -> Translation:
    encoder, own_encoder, decoder = pairs
    per_sigma, per_own_sigma, per_tau = (linalg.safe_reciprocal(p.correlations) for p in pairs)
    w_tilde = center(scores[3][1], shares) * per_tau
    input_overlap = matmul(encoder.outer.T, own_encoder.inner) * per_own_sigma
    result = Translation(
        *(correlations(*pair, shares)[0] for pair in scores),
        R=matmul(encoder.inner.T, decoder.inner),
        held_out_R=per_sigma[:, None] * matmul(w.T * shares, w_tilde),
        native_R=matmul(input_overlap, matmul(own_encoder.inner.T, decoder.inner)),
        converged=xp.stack(flags).all() & valid,
    )
    return nan_unless(valid, result)
