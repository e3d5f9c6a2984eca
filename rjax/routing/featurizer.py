"""From rows to the moments of their features, through maps that are frozen."""

from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from rjax.kernels import feature_maps
from rjax.kernels.feature_maps import Explicit, FeatureMap
from rjax.kernels.fitted import FittedKernel
from rjax.numerics.pytree import pytree, static
from rjax.routing.problem import Problem, View
from rjax.routing.signs import SignReference, reference_function
from rjax.solvers.moments import Moments, batch_moments

COVARIATES = "the covariates"


@pytree
class Featurizer:
    """Each view's feature map, and the sign reference of each outer view of `crosses`.

    The blocks of its moments are "NAME", "NAME missed", "NAME reference" and `COVARIATES`.
    """

    maps: dict[str, FeatureMap]
    references: dict[str, SignReference]
    crosses: tuple[tuple[str, str], ...] = static()

    def blocks(self, rows: Mapping[str, Array], dtype: np.dtype) -> dict[str, Array]:
        blocks = {f"{name} reference": f(rows[name]) for name, f in self.references.items()}
        for name, features in self.maps.items():
            blocks[name], missed = features.features(rows[name], dtype)
            blocks[f"{name} missed"] = missed[:, None]
        return blocks

    def pairs(self, *, covariates: bool) -> list[tuple[str, str]]:
        pairs = [*((name, name) for name in self.maps), *self.crosses]
        pairs += [(f"{name} reference", name) for name in self.references]
        if covariates:
            pairs += [(COVARIATES, name) for name in dict.fromkeys(a for a, _ in pairs)]
        return pairs

    def moments(
        self, rows: Mapping[str, Array], weights: Array, covariates: Array | None = None
    ) -> Moments:
        """Of one batch, in the dtype of its weights."""
        blocks = self.blocks(rows, weights.dtype)
        if covariates is not None:
            blocks[COVARIATES] = covariates
        return batch_moments(blocks, weights, self.pairs(covariates=covariates is not None))


def fit_featurizer(
    problem: Problem, kernels: Mapping[str, FittedKernel], crosses: Sequence[tuple[str, str]]
) -> Featurizer:
    """`crosses` are the pairs to solve, each (outer, inner)."""
    views = {view.name: view for view in problem.views}
    return Featurizer(
        {name: feature_map(problem, view, kernels[name]) for name, view in views.items()},
        {name: reference_function(problem.sample(views[name])) for name, _ in crosses},
        tuple(crosses),
    )


def feature_map(problem: Problem, view: View, kernel: FittedKernel) -> FeatureMap:
    if view.plan.form == "features":
        return Explicit(kernel.kernel)
    build = feature_maps.nystrom if view.plan.form == "nystrom" else feature_maps.fourier
    return build(kernel.kernel, problem.sample(view), view.plan.size, problem.key(view))
