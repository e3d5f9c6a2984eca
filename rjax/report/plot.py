"""`plot`: a result as a Matplotlib figure."""

from typing import TYPE_CHECKING

import jax

from rjax.routing.results import CCA, Summary
from rjax.stats import Probes
from rjax.stats.validate import Validation

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(result: Summary | Validation | CCA | Probes) -> "Figure":
    """Draw the flow σ → R → τ, R and the spectra; for `cca`, the one spectrum.

    A result of `validate` adds held-out correlations, and greys modes that are not significant.
    A result of `probe` is drawn by layer beside its controls, at the last checkpoint.
    """
    # Imported here so that `import rjax` does not load Matplotlib.
    from matplotlib import pyplot

    from rjax.report import figures, networks

    if isinstance(result, Probes):
        figure, axes = pyplot.subplots(figsize=(6.5, 4), layout="constrained")
        networks.draw_probes(axes, result)
        return figure
    if not isinstance(result, Summary | Validation | CCA):
        raise ValueError(
            f"result must come from route, validate, cca or probe, not {type(result).__name__}"
        )
    if jax.tree.leaves(result)[0].ndim != 1:
        raise ValueError("result is a batch of results; pick one with jax.tree.map")

    fitted = result.routing if isinstance(result, Validation) else result
    if isinstance(fitted, CCA):
        figure, axes = pyplot.subplots(figsize=(5, 3.2), layout="constrained")
        figures.draw_spectrum(axes, figures.unvalidated("Kernel CCA", "σ", fitted.correlations))
    else:
        figure, axes = pyplot.subplots(2, 2, figsize=(11, 7.5), layout="constrained")
        sides = figures.sides(fitted, result if isinstance(result, Validation) else None)
        figures.draw_flow(axes[0, 0], fitted, *sides)
        figures.draw_matrix(axes[0, 1], fitted)
        for place, side in zip(axes[1], sides, strict=True):
            figures.draw_spectrum(place, side)
    if not fitted.converged:
        figure.suptitle("Not converged: do not trust these numbers", color=figures.POSITIVE)
    return figure
