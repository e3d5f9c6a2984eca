"""`plot`: a result as a Matplotlib figure."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rjax.stats.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(result: Any) -> "Figure":
    """Draw a result as a Matplotlib figure, with modes numbered from 1.

    A routing shows the flow σ → R → τ, R and the spectra. A result of `validate` adds held-out
    correlations, and greys modes that are not significant.

    Args:
        result: From `route`, `validate`, `sweep`, `cca`, `compare`, `probe`, `intervals`,
            `cross_validate`, `trace`, `contrast`, `circuit`, `rjax.causal` or most of
            `rjax.calculus`; or a trace's map. A list or a dict of traces is drawn side by side.

    Returns:
        A new pyplot figure, to show or save. Its title warns if the result has not converged.

    Example:
        >>> import numpy as np, rjax
        >>> from matplotlib import pyplot
        >>> x = np.random.default_rng(0).normal(size=(50, 2))
        >>> figure = rjax.plot(rjax.cca(x, x**3, k=2, kernel=rjax.Linear()))
        >>> type(figure).__name__
        'Figure'
        >>> pyplot.close(figure)
    """
    # Imported here so that `import rjax` does not load Matplotlib.
    from matplotlib import pyplot

    from rjax.report.marks import POSITIVE
    from rjax.report.pictures import picture_of

    draw, size = picture_of(result)
    figure = pyplot.figure(figsize=size, layout="constrained")
    draw(figure, result)
    if not np.all(getattr(getattr(result, "routing", result), "converged", True)):
        doubt = "the grey cells" if isinstance(result, Sweep) else "do not trust these numbers"
        figure.suptitle(f"Not converged: {doubt}", color=POSITIVE)
    return figure
