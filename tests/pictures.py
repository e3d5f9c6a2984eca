"""What a figure of `rjax.plot` shows."""

import io

import numpy as np
from matplotlib import pyplot

import rjax


def assert_drawn(result, values):
    """Some heat map, set of bars or scatter of the result's figure holds just these values."""
    figure = rjax.plot(result)
    figure.savefig(io.BytesIO(), dpi=20)
    pyplot.close(figure)
    drawn = []
    for axes in figure.axes:
        drawn += [image.get_array() for image in axes.images]
        drawn += [getattr(bars, "datavalues", []) for bars in axes.containers]
        drawn += [points.get_offsets()[:, 1] for points in axes.collections]
    flat = np.ravel(values)
    assert any(np.size(d) == flat.size and np.allclose(np.ravel(d), flat) for d in drawn)
