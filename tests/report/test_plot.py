import io

import jax
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import rjax
from tests import systems

X, H, Y = systems.network()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("k", [(1, 1), (40, 3)])
def test_the_figure_shows_the_results_numbers(k):
    v = rjax.validate(X, H, Y, k=k, kernel=rjax.Linear())
    for result, expected in (
        (v, [*v.routing.sigma, *v.encoder]),
        (v.routing.summary, v.routing.sigma),
    ):
        figure = rjax.plot(result)
        figure.savefig(io.BytesIO())
        assert_allclose(figure.axes[1].images[0].get_array(), v.routing.R)
        assert_allclose([bar.get_height() for bar in figure.axes[2].patches], expected)


def test_a_pair_is_one_spectrum_and_a_batch_is_refused():
    pair = rjax.cca(X, H, k=2, kernel=rjax.Linear())
    (axes,) = rjax.plot(pair).axes
    assert_allclose([bar.get_height() for bar in axes.patches], pair.correlations)
    with pytest.raises(ValueError, match="batch"):
        rjax.plot(jax.tree.map(lambda leaf: leaf[None], pair))
