"""Comparison of systems by their spectra, their modes and their routing matrices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from rjax.calculus.attribution import LEAST_OVERLAP, Angles, column_angles
from rjax.calculus.distance import EndToEnd, Smoother, distance_between, end_to_end, smoother_of
from rjax.calculus.similarity import Similarity, represent, score_similarity
from rjax.calculus.systems import as_system, pool_outputs, read_systems
from rjax.inputs.arguments import checked_ranks
from rjax.numerics import factorize, linalg
from rjax.numerics.backend import compiled, eager, xp
from rjax.numerics.derivatives import nan_unless, stop_gradient
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, show
from rjax.routing import advice
from rjax.routing.diagnostics import Traits
from rjax.routing.landmarks import Pairs, refined
from rjax.routing.options import (
    DEFAULT_KERNEL,
    KernelOption,
    Method,
    Options,
    RidgeOption,
    checked_options,
)
from rjax.routing.results import advice_to_show, require_single
from rjax.routing.whitened import PairScores, WhitenedView, pair_modes, whiten_as
from rjax.solvers.interface import PairDiagnostics
from rjax.solvers.svd import top_triplets
from rjax.stats.alignment import alignment, carry

System = tuple[ArrayLike, ArrayLike]

_POOR_MATCH = 0.5


@pytree
class Comparison:
    """Two systems side by side. A first axis of two is the first system, then the second.

    `sigma`, `R` and `tau` are what `route` gives for each. Whatever sets one system's outputs
    against the other's is measured with Y whitened on the outputs of both.

    Attributes:
        sigma, tau: Level 1, the spectra.
        input_overlap, output_overlap: Level 2: [i, j] is the cosine between mode i of the first
            and mode j of the second, u¹ᵀu² and v¹ᵀv². If the outputs are not distributed alike,
            each system's v are first made orthonormal again, with the least change.
        R: Level 3: each routing, in its own modes.
        aligned_R: The second R, with its modes reordered, signed, and turned within tied blocks
            to match the first's. That match is only as good as level 2.
        projected_R: The second R, projected on the first's modes by the overlaps.
        routing_distance: ‖R¹ − aligned_R‖, in the Frobenius norm.
        angles: The principal angles between the input features that each routes to its output.
        distance: d_IO = ‖C̃¹_XY − C̃²_XY‖, which depends on neither H nor k. What noise in the
            outputs adds to it by chance is taken off.
        relative_distance: d_IO over √(‖C̃¹‖² + ‖C̃²‖²): 0 if equal, 1 if unrelated, √2 if opposite.
        distance_error, relative_distance_error: Their standard errors, from that noise.
        factored_distance: The distance between the two u σRτ vᵀ, which depends on both.
        masses, shared_mass: `factored_distance`² is masses[0] + masses[1] − 2 shared_mass.
        similarity: CKA and its kin, between the two hidden states.
        splits_tie: A k cuts a block of tied modes, so levels 2 and 3 are partly arbitrary.
        approximation_error: The largest among the views.
        traits: What `advice()` goes by: of X, then H and Y of each system.
    """

    sigma: Float[Array, "2 k1"]
    tau: Float[Array, "2 k2"]
    input_overlap: Float[Array, "k1 k1"]
    output_overlap: Float[Array, "k2 k2"]
    R: Float[Array, "2 k1 k2"]
    aligned_R: Float[Array, "k1 k2"]
    projected_R: Float[Array, "k1 k2"]
    routing_distance: Float[Array, ""]
    angles: Angles
    distance: Float[Array, ""]
    relative_distance: Float[Array, ""]
    distance_error: Float[Array, ""]
    relative_distance_error: Float[Array, ""]
    factored_distance: Float[Array, ""]
    masses: Float[Array, " 2"]
    shared_mass: Float[Array, ""]
    similarity: Similarity
    splits_tie: Bool[Array, ""]
    approximation_error: Float[Array, ""]
    converged: Bool[Array, ""]
    traits: tuple[Traits, ...]

    def __repr__(self) -> str:
        names = "distance", "relative_distance", "relative_distance_error", "routing_distance"
        shown = {name: getattr(self, name) for name in (*names, "sigma", "tau", "converged")}
        return show("Comparison", **shown, **advice_to_show(self, self.converged))

    def advice(self) -> list[str]:
        """What to know before reading one concrete comparison: the command's warnings, in Python.

        Returns:
            A sentence or two for each thing, with its remedy.
        """
        return advice.spelled(
            self.sentences(["x", *(f"{v} of {n}" for n in ("first", "second") for v in "hy")])
        )

    def sentences(self, names: Sequence[str]) -> Iterator[str]:
        """The advice before its options are spelled, with these names for the five views."""
        require_single("advice", self.converged)
        cause = "a ridge is too small for the dtype, or the landmarks are too few"
        yield from advice.about_problems([] if self.converged else [cause])
        for name, traits in zip(names, self.traits, strict=True):
            yield from advice.about_view(name, traits)
        yield from advice.about_approximation(float(self.approximation_error), "it")
        if self.splits_tie:
            yield (
                "The last mode kept is tied with the next, so levels 2 and 3 are partly arbitrary. "
                "Raise {--k|k} to keep the whole block."
            )
        for side, overlap, strengths in (
            ("input", self.input_overlap, self.sigma),
            ("output", self.output_overlap, self.tau),
        ):
            count = np.count_nonzero(strengths, axis=1).max()
            if count and (share := float(np.sum(np.square(overlap))) / count) < _POOR_MATCH:
                yield (
                    f"The two systems share only {share:.0%} of their {side} modes, so entries of "
                    "R do not correspond. Raise {--k|k}, as shared features may lie further down."
                )


class _Solved(NamedTuple):
    """One system's routing, with its modes and operators in coordinates that all systems share."""

    sigma: Array
    routing: Array
    tau: Array
    u: Array
    v: Array
    factored: Array
    end_to_end: EndToEnd
    encoder: PairDiagnostics
    decoder: PairDiagnostics


@eager
def compare(
    x: ArrayLike,
    first: System,
    second: System,
    *,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Comparison:
    """Compare two systems, run on the same inputs, by their spectra, modes and routing.

    Args:
        x: The inputs.
        first, second: Each a pair (h, y) on those rows. The hidden states may differ in width. The
            outputs must have the same columns, with the same meaning.
        k, kernel, ridge, method, mask, weights, key: As for `route`, and shared by both systems.

    Returns:
        A `Comparison`: both routings, the overlaps of their modes, and the distances between them.

    Example:
        Two systems have the same hidden state, but opposite outputs.

        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> c = rjax.compare(x, (x, x[:, 0]), (x, -x[:, 0]), k=2, kernel=rjax.Linear())
        >>> print(f"{c.relative_distance:.3f} {c.similarity.cka:.3f}")
        1.414 1.000
    """
    systems = {"first": first, "second": second}
    return _compare(x, systems, [(0, 1)], k, kernel, ridge, method, mask, weights, key)[0]


@eager
def compare_all(
    x: ArrayLike,
    systems: Sequence[System],
    *,
    k: int | tuple[int, int] = 8,
    kernel: KernelOption = DEFAULT_KERNEL,
    ridge: RidgeOption = None,
    method: Method | None = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    key: Array | None = None,
) -> Comparison:
    """Compare every pair of several systems that were run on the same inputs.

    Each system is solved once. Y is whitened on the outputs of all, so `distance` obeys the
    triangle inequality up to its error, and differs from that of a pair compared alone.

    Args:
        x: The inputs.
        systems: A list of M ≥ 2 pairs (h, y), each as for `compare`.
        k, kernel, ridge, method, mask, weights, key: As for `route`, and shared by all systems.

    Returns:
        A `Comparison` whose arrays gain two leading axes, (M, M): [i, j] compares system i with j.

    Example:
        >>> import numpy as np, rjax
        >>> x = np.random.default_rng(0).normal(size=(200, 2))
        >>> systems = [(x, x[:, 0]), (x, -x[:, 0])]
        >>> c = rjax.calculus.compare_all(x, systems, k=2, kernel=rjax.Linear())
        >>> print(np.asarray(c.relative_distance).round(2))
        [[0.   1.41]
         [1.41 0.  ]]
    """
    if not isinstance(systems, tuple | list) or len(systems) < 2:
        raise ValueError("systems must be a list of two or more pairs (h, y)")
    count = len(systems)
    named = {f"systems[{place}]": system for place, system in enumerate(systems)}
    pairs = [(i, j) for i in range(count) for j in range(count)]
    found = _compare(x, named, pairs, k, kernel, ridge, method, mask, weights, key)
    return jax.tree.map(lambda *a: xp.stack(a).reshape(count, count, *a[0].shape), *found)


def _compare(
    x: ArrayLike, systems: Mapping[str, Any], pairs: list[tuple[int, int]], k: Any, *given: Any
) -> list[Comparison]:
    ranks, named = checked_ranks(k), {"x": x}
    for name, system in systems.items():
        named[f"h of {name}"], named[f"y of {name}"] = as_system(name, system)
    kernel, ridge, method, mask, weights, key = given
    options = checked_options(kernel, ridge, method, key)
    rows = read_systems(options, named, mask=mask, weights=weights)

    def solve(options: Options) -> tuple[Options, WhitenedView, list[tuple[Any, ...]]]:
        inputs, found = whiten_as(rows, options, "x"), []
        for name in systems:
            h, y = (whiten_as(rows, options, role, f"{role} of {name}") for role in "hy")
            modes = pair_modes(inputs, h, ranks[0]), pair_modes(y, h, ranks[1])
            found.append(
                (*modes, represent(h, rows.views[f"h of {name}"]), h.diagnostics, y.diagnostics)
            )
        return options, inputs, found

    def pairs_of(found: tuple[Any, ...]) -> Pairs:
        return [
            (roles, pair.diagnostics)
            for own in found[2]
            for roles, pair in zip(("xh", "yh"), own, strict=False)
        ]

    options, inputs, found = refined(solve, rows, options, pairs_of)
    outputs, z = pool_outputs(options, rows), inputs.z
    smoother = smoother_of(z, inputs.weights)
    solved = [
        _place(own[0], own[1], smoother, y) for own, y in zip(found, outputs.features, strict=True)
    ]
    described = [
        inputs.diagnostics,
        outputs.diagnostics,
        *(view for own in found for view in own[3:]),
    ]
    error = xp.stack([view.approximation_error for view in described]).max()
    sound = xp.stack([view.is_sound for view in described]).all()
    unordered = {(min(pair), max(pair)) for pair in pairs}
    alike = {(i, j): score_similarity(found[i][2], found[j][2]) for i, j in unordered}

    def levels(i: int, j: int) -> Comparison:
        traits = tuple(view.traits for view in (inputs.diagnostics, *found[i][3:], *found[j][3:]))
        return _levels(
            solved[i], solved[j], smoother, alike[min(i, j), max(i, j)], error, sound, traits
        )

    return [levels(i, j) for i, j in pairs]


@compiled()
def _place(encoder: PairScores, decoder: PairScores, smoother: Smoother, y: Array) -> _Solved:
    sigma, tau, x = encoder.correlations, decoder.correlations, smoother.whitened
    routing = matmul(encoder.inner.T, decoder.outer) * linalg.safe_reciprocal(tau)
    written, read = matmul(x.T, encoder.inner), matmul(y.T, decoder.inner)  # uσ and vτ
    u, v = written * linalg.safe_reciprocal(sigma), _nearest_orthonormal(read)
    operators = carry(routing, written, read), end_to_end(smoother, y)
    return _Solved(sigma, routing, tau, u, v, *operators, encoder.diagnostics, decoder.diagnostics)


def _nearest_orthonormal(columns: Array) -> Array:
    """Scale the columns to unit length and return their polar factor. Zero columns stay zero."""
    count = columns.shape[1]
    unit = columns * linalg.safe_reciprocal(linalg.safe_sqrt(count * xp.sum(columns**2, 0)))
    floor = xp.asarray(64 * linalg.epsilon(unit.dtype), unit.dtype)
    left, _, right = top_triplets(unit, floor, min(unit.shape))
    return nan_unless(xp.isfinite(columns).all(), matmul(left, right.T))


@compiled()
def _levels(
    a: _Solved,
    b: _Solved,
    smoother: Smoother,
    alike: Similarity,
    error: Array,
    resolved: Array,
    traits: tuple,
) -> Comparison:
    sides = (a.encoder, b.encoder), (a.decoder, b.decoder)
    overlaps = matmul(a.u.T, b.u), matmul(a.v.T, b.v)
    maps = [
        alignment(overlap, first.blocks, second.blocks)
        for overlap, (first, second) in zip(overlaps, sides, strict=True)
    ]
    aligned = carry(b.routing, *maps)
    # The encoder modes of the two together span this many dimensions.
    both = linalg.zero_unless_finite(xp.hstack([a.u, b.u]))
    room = xp.sum(factorize.singular_values(stop_gradient(both)) > LEAST_OVERLAP)
    distance, spread, size = distance_between(a.end_to_end, b.end_to_end, smoother)
    diagnostics = [pair for side in sides for pair in side]
    return Comparison(
        sigma=xp.stack([a.sigma, b.sigma]),
        tau=xp.stack([a.tau, b.tau]),
        input_overlap=overlaps[0],
        output_overlap=overlaps[1],
        R=xp.stack([a.routing, b.routing]),
        aligned_R=aligned,
        projected_R=carry(b.routing, *overlaps),
        routing_distance=linalg.safe_norm(a.routing - aligned),
        angles=column_angles(a.routing, b.routing, overlaps[0], room, LEAST_OVERLAP),
        distance=distance,
        relative_distance=distance * linalg.safe_reciprocal(size),
        distance_error=spread,
        relative_distance_error=spread * linalg.safe_reciprocal(size),
        factored_distance=linalg.safe_norm(a.factored - b.factored),
        masses=xp.stack([xp.sum(a.factored**2), xp.sum(b.factored**2)]),
        shared_mass=xp.sum(a.factored * b.factored),
        similarity=alike,
        splits_tie=xp.stack([pair.splits_tie for pair in diagnostics]).any(),
        approximation_error=error,
        converged=resolved
        & xp.stack([p.converged & ~p.too_few_landmarks for p in diagnostics]).all(),
        traits=traits,
    )
