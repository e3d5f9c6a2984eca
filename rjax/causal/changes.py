"""The change in Y from each input to its counterfactual, and the passes that divide it up."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rjax.causal.distances import softmax
from rjax.causal.estimates import Sums
from rjax.causal.experiment import fitted_metric
from rjax.kernels.gradients import Gradients
from rjax.numerics.devices import Tensor, beside, kept_where, library_of, to_host
from rjax.routing.metric import Metric, by_row
from rjax.sites import edits
from rjax.sites.inputs import Between, Inputs
from rjax.sites.model import Model, Part, Run

STEPS = 3  # along the path, at which gradients are taken
_FEWEST_DISTINCT = 16
_GOLDEN = (5**0.5 - 1) / 2


class Changes:
    """Pairs of inputs, and totals over them in a `state` that a journal can save at `progress`.

    Attributes:
        model: Its entries are sites too.
        units: A number for each pair, which it shares with its group and with its repeats.
        guesses: What was taken for repeats.
    """

    def __init__(
        self,
        model: Model,
        against: Inputs,
        groups: np.ndarray,
        request: Gradients,
        progress: Callable[[str], None] = lambda line: None,
        state: dict[Any, Any] | None = None,
    ) -> None:
        self.model = dataclasses.replace(model, sites={**model.entries, **model.sites})
        self.against, self._request, self.progress = against, request, progress
        self.state = {} if state is None else state
        self.sums = Sums(self.state.setdefault("sums", {}))
        pairs = np.hstack([model.inputs.summary(), against.summary()])
        _, firsts, kinds = np.unique(pairs, True, True, axis=0)
        # A few kinds of pair are a population, which the pairs are draws from.
        firsts = np.arange(len(pairs)) if len(firsts) < _FEWEST_DISTINCT else firsts[kinds.ravel()]
        self.units = np.unique(groups[firsts], return_inverse=True)[1]
        repeats = np.sum(firsts != np.arange(len(firsts)))
        self.guesses = [
            f"{repeats:,} pairs repeat earlier ones, and count for no further evidence."
        ]
        self.guesses *= bool(repeats)

    @functools.cached_property
    def metric(self) -> Metric:
        if self.model.y_width == 1:  # one column has only a sign
            return Metric(None, False)
        return fitted_metric(
            self.model, self._request, np.flatnonzero(self.model.live), self.against
        )

    def add(
        self, title: str, index: np.ndarray, step: Callable[[np.ndarray], Sums], key: str = ""
    ) -> None:
        """Add what `step` gives for each batch of these pairs, unless that was done under `key`."""

        def of_batch(part: Part) -> Sums:
            self.progress(f"{title}: {part.number} of {part.batches}")
            return step(part.sequences)

        order, stage = self.model.longest_first(index), f"{title} {key}"
        for part, found in self.model.in_batches(order, of_batch, start=self.state.get(stage, 0)):
            self.sums.merge(found)
            self.state[stage] = part.stop

    def direction(self, y: Tensor, other: Tensor, real: np.ndarray) -> Tensor:
        """Return c, where c·(y′ − y) is their distance: for logits, the symmetric KL divergence."""
        if self.metric.logits:
            return kept_where(real, softmax(other) - softmax(y))
        change = kept_where(real, other) - kept_where(real, y)
        return library_of(y).sign(change) if y.shape[-1] == 1 else self.metric.times(change)

    def runs(self, index: np.ndarray, sites: Sequence[str]) -> tuple[Run, Run, Tensor]:
        """Return the runs of some inputs and of their counterfactuals, and the `direction`."""
        other, run = (self.model.run(index, sites, inputs=each) for each in (self.against, None))
        return run, other, self.direction(run.finite_y(), other.finite_y(), run.y_window.real)

    def shares(self, steps: int) -> np.ndarray:
        """Return how far along the path each pair is at each step: (steps, pairs).

        Each pair has its points at an offset of its own, so together they miss no sharp turn.
        """
        offsets = (0.5 + _GOLDEN * np.arange(len(self.against))) % 1
        return (np.arange(steps)[:, None] + offsets) / steps if steps else 0 * offsets[None]

    def gradients(
        self, run: Run, other: Run, direction: Tensor, names: Sequence[str], steps: int
    ) -> dict[str, Tensor]:
        """Return each site's mean gradient on the line between the inputs, or their embeddings."""
        changes = ((name, other.rows(name) - run.rows(name)) for name in self.model.entries)
        entry = next(((n, c) for n, c in changes if to_host(library_of(c).any(c != 0))), None)

        def at(shares: np.ndarray) -> Run:
            if entry is None:
                between = Between(self.model.inputs, self.against, shares)
                return self.model.run(run.index, names, gradients=True, inputs=between)
            edit = edits.add(entry[1] * beside(shares[run.index, None, None], entry[1]))
            return run.edited({entry[0]: edit}, gradients=names)

        found: dict[str, Tensor] = {}
        for shares in self.shares(steps):
            for name, gradient in at(shares).vjp(direction / max(steps, 1)).items():
                found[name] = gradient + found.get(name, 0)
        return found


def along(direction: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Return c·(new − old) for each row of Y."""

    def of_rows(direction: Tensor, new: Tensor, old: Tensor) -> Tensor:
        with np.errstate(invalid="ignore"):  # padding and masked logits
            return xp.sum(xp.where(direction == 0, 0, direction * (new - old)), axis=1)

    xp = library_of(direction)
    return by_row(of_rows, direction, new, old)
