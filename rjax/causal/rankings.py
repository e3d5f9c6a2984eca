"""Which sites carry the change in Y from each input to its counterfactual."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.distances import softmax
from rjax.causal.estimates import BLOCKS, Estimate, Sums
from rjax.causal.experiment import fitted_metric
from rjax.kernels.gradients import Gradients
from rjax.numerics.devices import Tensor, kept_where, library_of
from rjax.routing.metric import Metric, by_row
from rjax.sites import edits
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model, Part, Run
from rjax.sites.names import HEADS


class Contrast(NamedTuple):
    """How much of the change in Y from the inputs to their counterfactuals goes through one site.

    Attributes:
        estimate: g·(h′ − h), from one backward pass, as a share of the whole change.
        swapped: The same share by a real swap, for the sites with the largest estimates.
    """

    estimate: Estimate
    swapped: Estimate | None


class Ranking(dict[str, Contrast]):
    """A dict from each site's name to its `Contrast`, the largest first."""

    def table(self) -> list[dict[str, Any]]:
        """The ranking as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `site`, with its `estimate` and `swapped`, and the `_low` and `_high`
            end of each. `swapped` is NaN where there was no swap.
        """
        return [
            {"site": name}
            | estimate.columns("estimate")
            | (Estimate() if swapped is None else swapped).columns("swapped")
            for name, (estimate, swapped) in self.items()
        ]


def ranked(
    model: Model,
    against: Inputs,
    units: np.ndarray,
    request: Gradients,
    level: float,
    checked: int,
    progress: Callable[[str], None] = lambda line: None,
) -> Ranking:
    """Rank all sites by gradients, and swap the top ones. Sequences of one unit share a block."""
    live = np.flatnonzero(model.live)
    is_fitted = model.y_width > 1  # one column has only a sign
    metric = fitted_metric(model, request, live, against) if is_fitted else Metric(None, False)
    sums, order = Sums(), model.longest_first(live)

    def totals(
        title: str, sites: list[str], terms: Callable[..., Iterator], gradients: bool
    ) -> None:
        def of_batch(part: Part) -> Sums:
            progress(f"{title}: {part.number} of {part.count}")
            other = model.run(part.sequences, sites, inputs=against)
            run, found = model.run(part.sequences, sites, gradients=gradients), Sums()
            direction = _direction(run.finite_y(), other.finite_y(), metric)
            for name, values, real in terms(run, other, kept_where(run.y_window.real, direction)):
                found.add(name, values, real, units[run.index] % BLOCKS)
            return found

        for _, found in model.in_batches(order, of_batch):
            sums.merge(found)

    totals("Ranking by gradients", list(model.sites), _estimates, True)
    if not sums.total("whole"):
        raise ValueError("y is the same for against as for the inputs, so there is nothing to rank")
    names = sorted(model.sites, key=lambda name: -abs(sums.total((name, "estimate"))))
    kinds = ([name for name in names if (HEADS in name) == is_head] for is_head in (False, True))
    if top := [name for kind in kinds for name in kind[:checked]]:
        totals("Checking by swaps", top, _swaps, False)
    return Ranking(
        (
            name,
            Contrast(
                sums.share((name, "estimate"), "whole", level),
                sums.share((name, "swapped"), "whole", level) if name in top else None,
            ),
        )
        for name in names
    )


def _estimates(run: Run, other: Run, direction: Tensor) -> Iterator[tuple]:
    yield "whole", _along(direction, other.y, run.y), run.y_window.real
    for name, gradient in run.vjp(direction).items():
        terms = library_of(gradient).sum(gradient * (other.rows(name) - run.rows(name)), axis=-1)
        yield (name, "estimate"), terms, run.window_of(name).real


def _swaps(run: Run, other: Run, direction: Tensor) -> Iterator[tuple]:
    for name in run.names:
        is_known = run.model.carries_all(name)
        moved = other if is_known else run.edited({name: edits.swap(other.rows(name))})
        y = moved.finite_y(" after a swap")
        yield (name, "swapped"), _along(direction, y, run.y), run.y_window.real


def _direction(y: Tensor, other: Tensor, metric: Metric) -> Tensor:
    """Return c, where c·(y′ − y) is their distance: for logits, the symmetric KL divergence."""
    if metric.logits:
        return softmax(other) - softmax(y)
    return library_of(y).sign(other - y) if y.shape[-1] == 1 else metric.times(other - y)


def _along(direction: Tensor, new: Tensor, old: Tensor) -> Tensor:
    def of_rows(direction: Tensor, new: Tensor, old: Tensor) -> Tensor:
        with np.errstate(invalid="ignore"):  # padding and masked logits
            return xp.sum(xp.where(direction == 0, 0, direction * (new - old)), axis=1)

    xp = library_of(direction)
    return by_row(of_rows, direction, new, old)
