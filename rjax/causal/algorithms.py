"""An algorithm over named variables: what it gives when one is swapped, and how near a model is."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.distances import are_probabilities, probabilities
from rjax.causal.pairs import Pairs
from rjax.causal.variable_effects import CANNOT_TELL
from rjax.causal.variables import Variable
from rjax.inputs.arguments import parameters_of
from rjax.numerics.devices import Tensor, beside, kept_where, library_of
from rjax.routing.metric import Metric
from rjax.sites.positions import at_columns

NEITHER = "neither"


class Target(NamedTuple):
    """What an algorithm gives for the rows of Y, on the host.

    Attributes:
        labels: Its classes, or the largest of its `values`.
        values: Numbers; or with no `metric`, probabilities of classes; or None if it gave classes.
    """

    labels: np.ndarray
    values: np.ndarray | None
    metric: Metric | None

    def differs_from(self, other: "Target") -> np.ndarray:
        if self.values is None or other.values is None:
            return self.labels != other.labels
        return np.count_nonzero(~np.isclose(self.values, other.values, 1e-9, 0), -1) > 0

    def points(self, y: Tensor) -> Tensor:
        """Return it as points in the plain distance, beside a network's output `y`."""
        wanted = self._beside(y)
        return library_of(y).sqrt(wanted) if self.metric is None else self.metric.points(wanted)

    def points_of(self, y: Tensor, real: np.ndarray) -> Tensor:
        """Return a network's output in the same space. Classes get Hellinger's distance."""
        if self.metric is not None:
            return self.metric.points(kept_where(real, y))
        return library_of(y).sqrt(probabilities(_even_unless(real, y)))

    def misfit(self, y: Tensor, real: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the network's points, or its top class, and those less the algorithm's."""
        points, xp = self.points_of(y, real), library_of(y)
        if self.values is None:
            points = xp.astype(points == xp.max(points, axis=-1, keepdims=True), points.dtype)
        return points, points - self.points(y)

    def cotangent(self, y: Tensor, real: np.ndarray) -> Tensor:
        """Return the gradient in Y of the squared distance, or for classes of the cross-entropy."""
        y, wanted = _even_unless(real, y), self._beside(y)
        if self.metric is not None:
            return kept_where(real, self.metric.times(y - wanted))
        return kept_where(
            real, -wanted / (y + 1e-12) if are_probabilities(y) else probabilities(y) - wanted
        )

    def _beside(self, y: Tensor) -> Tensor:
        if self.values is not None:
            return beside(self.values, y)
        is_label = beside(self.labels[..., None], y) == beside(np.arange(y.shape[-1]), y)
        return library_of(y).astype(is_label, y.dtype)


class Algorithm(NamedTuple):
    """A function, and the names of the variables that it takes."""

    name: str
    function: Callable[..., Any]
    variables: list[str]
    takes_rows: bool

    def target(
        self, pairs: Pairs, site: str, variables: Mapping[str, Variable], swapped: str | None = None
    ) -> Target:
        """Return what it gives on a batch, with one variable taken from the donors or with none."""
        run, window = pairs.run, pairs.run.window_of(site)
        for name in (name for name in self.variables if variables[name].known is not None):
            raise ValueError(
                f"the algorithm {self.name!r} takes {name!r}, which has missing values"
            )
        given = {
            name: variables[name].given(window, pairs.partners if name == swapped else None)
            for name in self.variables
        }
        found = np.asarray(
            self.function(**given, **({"rows": run.index} if self.takes_rows else {}))
        )
        table = self._by_row(found, pairs)
        width, real, subject = run.model.y_width, run.y_window.real, f"the algorithm {self.name!r}"
        if table.shape[-1] < width:
            labels = np.where(real, table[..., 0], 0)
            if not ((labels >= 0) & (labels < width)).all():
                raise ValueError(f"{subject} gives a class that is not one of 0 to {width - 1}")
            return Target(labels, None, None)
        values, metric = _even_unless(real, table.astype(float)), pairs.metric
        if not np.isfinite(values.max(-1) if metric.logits else values).all():
            raise ValueError(f"{subject} gives NaN or infinity")
        if metric.logits:
            return Target(values.argmax(-1), probabilities(values), None)
        return Target(values.argmax(-1), values, metric)

    def _by_row(self, found: np.ndarray, pairs: Pairs) -> np.ndarray:
        """Return its result for Y's rows. It may have positions at which Y is not read."""
        model, window, count = pairs.run.model, pairs.run.y_window, len(pairs.run.index)
        lengths = [1] * model.y_rows.is_single + [model.y_rows.grid.size]
        widths = [1] * (found.dtype.kind in "iub") + [model.y_width]
        if found.shape[:1] == (count,) and found.dtype.kind not in "USO":
            for length, width in itertools.product(lengths, widths):
                if found.size == count * length * width:
                    table = found.reshape(count, length, width)
                    return table if length == 1 else at_columns(table, window.places)
        raise ValueError(
            f"the algorithm {self.name!r} must give {model.y_width} numbers for each row of Y, or "
            f"one integer class; for {count * lengths[0]} rows, it gave {found.dtype} of shape "
            f"{found.shape}"
        )


def checked_algorithms(given: Any, variables: Sequence[str]) -> list[Algorithm]:
    """Take one function, which is named "algorithm", or a dict of them."""
    named = given if isinstance(given, Mapping) else {"algorithm": given}
    if not named or named.keys() & {NEITHER, CANNOT_TELL}:
        raise ValueError(f"give one or more algorithms, not named {NEITHER!r} or {CANNOT_TELL!r}")
    found = []
    for name, function in named.items():
        if not callable(function):
            raise ValueError(f"the algorithm {name!r} must be a function of the variables")
        arguments = parameters_of(function).values()
        named_only = [a for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
        takes_rows = "rows" not in variables and any(a.name == "rows" for a in named_only)
        known = {*variables, "rows"}
        for missing in (a for a in named_only if a.name not in known and a.default is a.empty):
            raise ValueError(
                f"the algorithm {name!r} takes {missing.name!r}, but the variables are "
                + (", ".join(map(repr, variables)) or "none")
            )
        takes_all = any(each.kind == each.VAR_KEYWORD for each in arguments)
        taken = [n for n in variables if takes_all or n in {a.name for a in named_only}]
        if not taken:
            raise ValueError(f"the algorithm {name!r} takes none of the variables")
        found.append(Algorithm(name, function, taken, takes_rows))
    return found


def _even_unless(real: np.ndarray, outputs: Tensor) -> Tensor:
    """Give padding equal probabilities, which are valid as logits and as numbers too."""
    return library_of(outputs).where(
        beside(real[..., None], outputs), outputs, 1 / outputs.shape[-1]
    )
