"""From rows to statistics: each view's fitted kernel, and its Gram matrix or its moments."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self, TypeVar

import numpy as np
from jax import Array
from jax.tree_util import Partial

from rjax.inputs.arguments import Valid
from rjax.inputs.logits import has_masks
from rjax.inputs.rows import Rows
from rjax.inputs.tables import Names
from rjax.kernels import feature_maps
from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear
from rjax.kernels.feature_maps import Explicit, FeatureMap, Landmarks, Sections
from rjax.kernels.sample import Sample
from rjax.kernels.wrappers import Affine, FittedKernel, Rescaling
from rjax.numerics import linalg, random
from rjax.numerics.backend import in_parallel, xp
from rjax.numerics.batches import Batch, fold_batches
from rjax.numerics.derivatives import stop_gradient
from rjax.numerics.large_matrices import LargeMatrix
from rjax.numerics.linalg import matmul
from rjax.numerics.pytree import pytree, static
from rjax.routing.covariates import covariate_basis
from rjax.routing.diagnostics import Drift, Traits
from rjax.routing.options import (
    PLACES,
    NoRidge,
    Options,
    Plan,
    ViewPlan,
    is_outer,
    layer_of,
    role_of,
)
from rjax.solvers import moments
from rjax.solvers.causal import Sensitivity, gradient_moments
from rjax.solvers.dual import Gram
from rjax.solvers.moments import COVARIATES, Centered, Moments
from rjax.solvers.primal import Covariance
from rjax.solvers.products import Products

T = TypeVar("T")

_TRAIT_ROWS = 512


@pytree
class SignReference:
    """Rows (n, d) to exp(clip(s, ±3)/2), (n, 1), where s is a standardised sum of z-scores.

    Each outer mode is given a positive covariance with this lopsided function of its own view,
    which depends on neither the solver, the order of the rows nor the basis of H.
    """

    means: Array
    mix: Array

    @staticmethod
    def fit(sample: Sample) -> "SignReference":
        sample = sample.without_gradient()
        means = sample.column_means
        mix = SignReference.weights(len(means), sample.dtype)
        raw = SignReference(means, mix * linalg.safe_reciprocal(sample.column_deviations()))
        deviation = linalg.nonzero(xp.sqrt(sample.mean(lambda rows: raw.total(rows) ** 2)))
        return SignReference(means, raw.mix / deviation)

    @staticmethod
    def weights(width: int, dtype: np.dtype) -> Array:
        """They are unequal, so that no symmetry between columns cancels the covariance."""
        return xp.asarray((np.arange(1, width + 1) + 0.3) ** -0.5, dtype)

    def total(self, rows: Array) -> Array:
        centered = xp.asarray(stop_gradient(rows), self.means.dtype) - self.means
        return linalg.matmul(centered, self.mix)[:, None]

    def __call__(self, rows: Array) -> Array:
        return xp.exp(xp.clip(self.total(rows), -3, 3) / 2)


@pytree
class FittedView:
    """What is fitted to a view, and then frozen while its statistics are taken.

    Attributes:
        features: None where the plan is a Gram matrix.
        reference: For an outer view, the function that fixes signs.
        fourier_error: The approximation error of Fourier features.
    """

    kernel: FittedKernel
    features: FeatureMap | None
    reference: SignReference | None
    fourier_error: Array | None
    plan: ViewPlan = static()
    traits: Traits | None = None

    def widened(self, factor: Array, sample: Sample) -> Self:
        """The view that a bandwidth `factor` times as large would have given."""
        kernel, features = self.kernel.widened(factor), self.features
        if isinstance(features, Landmarks):
            features = Landmarks.at(kernel.kernel, features.sections.anchors, sample.dtype)
        elif isinstance(features, Explicit):
            features = Explicit(features.kernel.widened(factor))
        return dataclasses.replace(self, kernel=kernel, features=features)._audited(sample)

    def _audited(self, sample: Sample) -> Self:
        if not (self.plan.form == "fourier" and isinstance(self.features, Explicit)):
            return self
        error = feature_maps.gram_error(self.kernel.kernel, self.features, sample)
        return dataclasses.replace(self, fourier_error=error)


@pytree
class Statistics:
    """All that whitening needs of one view. Its modes are sums over `functions` of a row."""

    sums: Gram | Products | Covariance | Sensitivity
    kernel: FittedKernel | None
    functions: FeatureMap | Sections | None
    valid: Valid
    plan: ViewPlan = static()
    fourier_error: Array | None = None
    traits: Traits | None = None
    drift: Drift | None = None


def statistics(rows: Rows, options: Options, plan: Plan) -> dict[str, Statistics]:
    """Every view's statistics, with those that pair each outer view with each inner one."""
    rows, valid = rows.guarded(options.valid), rows.valid & options.valid
    covariates = white_covariates(rows)

    def dual(name: str) -> Statistics:
        view = fit_view(rows, name, options, plan.views[name])
        return gram_statistics(rows, name, view, covariates, valid, plan.iterates)

    if plan.is_dual:
        return dict(zip(rows.views, in_parallel(dual, list(rows.views)), strict=True))
    views = fit_views(rows, options, plan)
    sums = fold(rows, covariates, lambda *batch: batch_moments(views, *batch)[0], moments.merge)
    return {
        name: feature_statistics(name, views, sums, Sample.of(rows, name).varies(), valid)
        for name in views
    }


def fit_views(rows: Rows, options: Options, plan: Plan) -> dict[str, FittedView]:
    fitted = in_parallel(lambda n: fit_view(rows, n, options, plan.views[n]), list(plan.views))
    return dict(zip(plan.views, fitted, strict=True))


def fit_view(rows: Rows, name: str, options: Options, plan: ViewPlan) -> FittedView:
    role, sample, features = role_of(name), Sample.of(rows, name), None
    given, width = options.kernel_for(name), rows.views[name].shape[1]
    if plan.form == "gradients":  # its features are H itself
        states = Sample.of(rows, layer_of(name, rows.views))
        frozen = FittedKernel.of(given.fit(sample), rows, name)
        return FittedView(frozen, Explicit(Linear()), SignReference.fit(states), None, plan)
    is_ridged = not isinstance(options.ridges[role], NoRidge)
    kernel = (given.fit if is_ridged else given.fit_span)(sample)
    if plan.form == "features":
        features = Explicit(kernel)
    elif plan.form != "gram":
        seed = random.split(options.seed, 3)[PLACES[role]]
        if plan.form == "fourier":
            features = Explicit(kernel.with_fourier_features(seed, width, plan.size, rows.dtype))
        else:
            anchors = feature_maps.choose_landmarks(kernel, sample, plan.size, seed)
            features = Landmarks.at(kernel, anchors, rows.dtype)
    frozen, traits = (
        FittedKernel.of(kernel, rows, name),
        traits_of(sample, given, is_ridged, rows.names.get(name)),
    )
    reference = SignReference.fit(sample) if is_outer(name) else None
    return FittedView(frozen, features, reference, None, plan, traits)._audited(sample)


def traits_of(sample: Sample, kernel: BaseKernel, is_ridged: bool, names: Names | None) -> Traits:
    unmasked = xp.asarray(getattr(names, "floor", None) is not None)
    if kernel.compares_labels:
        nothing = xp.zeros(sample.data.shape[1], sample.dtype)
        return dataclasses.replace(traits_from(nothing, rescaled=True), unmasked=unmasked)
    rows, weights = sample.spread_evenly(_TRAIT_ROWS)
    rescales = any(isinstance(part, Rescaling | FittedKernel) for part in kernel.walk())
    return dataclasses.replace(
        traits_from(
            matmul(weights, (rows - matmul(weights, rows)) ** 2), rescaled=rescales or not is_ridged
        ),
        like_ids=xp.all((rows == xp.round(rows)) & (rows >= 0)) & (rows.max() > 1),
        masked=has_masks(rows),
        unmasked=unmasked,
    )


def traits_from(variances: Array, *, rescaled: bool) -> Traits:
    """The traits that the variances of a view's columns show."""
    width, no = len(variances), xp.zeros((), bool)
    few = np.clip(width // 8, 1, 10)
    shares = xp.cumsum(-xp.sort(-variances)[:few]) * linalg.safe_reciprocal(variances.sum())
    is_loud = (shares[-1] > (0.5 if width >= 8 else 0.9)) & (width > 1 and not rescaled)
    last = xp.argmax(shares >= 0.95 * shares[-1]).astype(np.int32)
    loud = xp.where(is_loud, last + 1, 0)
    return Traits(loud, shares[last], no, no, xp.asarray(width, np.int32), no, no)


def white_covariates(rows: Rows) -> Array | None:
    if rows.covariates is None:
        return None
    return covariate_basis(rows.covariates, rows.all_shares(), rows.axes)


def gram_statistics(
    rows: Rows,
    name: str,
    view: FittedView,
    covariates: Array | None,
    valid: Valid,
    iterates: bool,
    gram: Array | None = None,
) -> Statistics:
    """`gram` is the view's reduced Gram matrix, if that is already known."""
    data, shares = rows.views[name], rows.all_shares()
    if view.plan.form == "gradients":
        states = xp.asarray(rows.views[layer_of(name, rows.views)], rows.dtype)
        own = Sensitivity.of_rows(states, data, shares, covariates, view.reference(states)[:, 0])  # pyright: ignore[reportOptionalCall]
        return Statistics(own, view.kernel, view.features, valid, view.plan)
    between = Partial(_gram_between, view.kernel.kernel, shares)
    reference = view.reference and view.reference(data)[:, 0]
    given = shares, Sample.of(rows, name).varies(), covariates, reference
    if iterates:
        matrix = (
            LargeMatrix(data, between, rows.gathered_from).held_if_it_fits()
            if gram is None
            else LargeMatrix(gram)
        )
        sums = Products.of(matrix, view.kernel.kernel.diagonal(data, rows.dtype), *given)
    else:
        sums = Gram.of(between(data, data) if gram is None else xp.asarray(gram), *given)
    sections = Sections(view.kernel.kernel, data, shares, sums.means)
    return Statistics(sums, view.kernel, sections, valid, view.plan, None, view.traits)


def _gram_between(kernel: BaseKernel, like: Array, a: Array, b: Array) -> Array:
    return xp.asarray(kernel.gram(a, b, like.dtype, reduced=True))


def feature_statistics(
    name: str, views: Mapping[str, FittedView], sums: Moments, varies: Array, valid: Valid
) -> Statistics:
    view = views[name]
    if view.plan.form == "gradients":
        return Statistics(Sensitivity.of(sums, name), view.kernel, view.features, valid, view.plan)
    outers = [] if is_outer(name) else partners_of(name, views)
    own = Covariance.of(sums, name, outers, varies, from_gram=view.plan.form == "nystrom")
    return Statistics(
        own, view.kernel, view.features, valid, view.plan, view.fourier_error, view.traits
    )


def partners_of(inner: str, views: Mapping[str, FittedView]) -> list[str]:
    """The outer views that an inner one is paired with: all but the gradients of other layers."""
    return [
        name
        for name in filter(is_outer, views)
        if views[name].plan.form != "gradients" or layer_of(name, views) == inner
    ]


def fold(
    rows: Rows,
    covariates: Array | None,
    summarize: Callable[[dict[str, Array], Array | None, Array], T],
    merge: Callable[[T, T], T],
    threads: int | None = None,
) -> T:
    """One pass, which merges `summarize(views, covariates, weights)` over batches of the rows."""

    def of(batch: Batch) -> T:
        return summarize(batch.rows[0], batch.rows[1], batch.weights)

    aligned = rows.views, covariates
    return fold_batches(of, merge, aligned, rows.shares(), rows.dtype, rows.axes, threads=threads)


def batch_moments(
    views: Mapping[str, FittedView],
    rows: Mapping[str, Array],
    covariates: Array | None,
    weights: Array,
) -> tuple[Moments, dict[str, Centered]]:
    """The moments of one batch, and the blocks that any further inner view is paired with."""
    given = {} if covariates is None else {COVARIATES: moments.center(covariates, weights)}
    parts, partners = [], dict(given)
    for name in sorted(views, key=is_outer, reverse=True):
        others = [] if is_outer(name) else partners_of(name, views)
        # The features of gradients are H itself, whose product a linear kernel forms anyway.
        twins = [o for o in others if views[o].plan.form == "gradients" and _is_linear(views[name])]
        paired, data = given | {o: partners[o] for o in others if o not in twins}, rows[name]
        if views[name].plan.form == "gradients":
            data = rows[layer_of(name, rows)]
            parts.append(gradient_moments(name, rows[name], weights, data.shape[1]))
        sums, centered = view_moments(name, views[name], data, weights, paired)
        copies = {(twin, name): sums.products[name, name] for twin in twins}
        parts.append(Moments(sums.weight, sums.means, sums.products | copies))
        partners |= {name: centered} if is_outer(name) else {}
    return moments.union(parts), partners


def _is_linear(view: FittedView) -> bool:
    kernel = view.kernel.kernel
    is_shift = isinstance(kernel, Affine) and kernel.factor is None
    return is_shift and type(kernel.kernel) is Linear and view.plan.form == "features"  # pyright: ignore[reportAttributeAccessIssue]


def view_moments(
    name: str,
    view: FittedView,
    rows: Array,
    weights: Array,
    partners: Mapping[str, Centered],
    gram: Array | None = None,
) -> tuple[Moments, Centered]:
    """One view's moments with itself and with `partners`, and its centred features.

    `gram` is that of the rows with the landmarks, if it is already known.
    """
    assert view.features is not None
    if gram is not None and isinstance(view.features, Landmarks):
        values, missed = view.features.from_gram(rows, gram)
    else:
        values, missed = view.features.features(rows, weights.dtype)
    blocks = {name: values, moments.missed_block(name): missed[:, None]}
    pairs = [(other, name) for other in (name, *partners)][view.plan.form == "gradients" :]
    if view.reference is not None:
        blocks[reference := moments.reference_block(name)] = view.reference(rows)
        pairs += [(reference, name), *((other, reference) for other in partners)]
    own = {block: moments.center(columns, weights) for block, columns in blocks.items()}
    return moments.gather({**partners, **own}, weights, pairs), own[name]
