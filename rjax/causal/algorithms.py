"""An algorithm over named variables: what it gives when one is swapped, and how near a model is."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rjax.causal.distances import Metric, are_probabilities, hellinger, probabilities
from rjax.causal.experiment import Batch
from rjax.causal.variables import Variable
from rjax.inputs.arguments import parameters_of

NEITHER, CANNOT_TELL = "neither", "cannot tell"


class Target(NamedTuple):
    """What an algorithm gives for the rows of Y: numbers, or else probabilities of classes."""

    values: np.ndarray
    metric: Metric | None

    def distances(self, y: np.ndarray, counted: np.ndarray) -> np.ndarray:
        if self.metric is not None:
            return self.metric(y, self.values, counted)
        return hellinger(probabilities(np.where(counted[:, None], y, 1 / y.shape[1])), self.values)

    def cotangent(self, y: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """The gradient in Y of the squared distance, or for classes of the cross-entropy."""
        y = np.where(counted[:, None], y, 1 / y.shape[1])
        if self.metric is not None:
            root = self.metric.root
            found = y - self.values if root is None else (y - self.values) @ root @ root.T
        elif are_probabilities(y):
            found = -self.values / np.maximum(y, 1e-12)
        else:
            found = probabilities(y) - self.values
        return found * counted[:, None]


class Algorithm(NamedTuple):
    """A function, and the variables that its arguments name."""

    name: str
    function: Callable[..., Any]
    variables: dict[str, Variable]
    takes_rows: bool

    def target(self, batch: Batch, metric: Metric, swapped: str | None = None) -> Target:
        given = {
            name: batch.swapped(own) if name == swapped else batch.given(own)
            for name, own in self.variables.items()
        }
        given |= {"rows": batch.sequences} if self.takes_rows else {}
        found, (rows, width) = np.asarray(self.function(**given)), batch.run.y_shape
        counted, name = batch.y_blocks >= 0, f"the algorithm {self.name!r}"
        fits = found.shape[:1] == batch.sequences.shape and found.dtype.kind not in "USO"
        if fits and width > 1 and found.size == rows and found.dtype.kind in "iub":
            labels = np.where(counted, found.ravel(), 0)
            if not ((labels >= 0) & (labels < width)).all():
                raise ValueError(f"{name} gives a class that is not one of 0 to {width - 1}")
            return Target((labels[:, None] == np.arange(width)).astype(np.float32), None)
        if not fits or found.size != rows * width:
            raise ValueError(
                f"{name} must give {width} numbers for each row of Y, or one integer class; for "
                f"{rows} rows, it gave {found.dtype} of shape {found.shape}"
            )
        values = np.where(counted[:, None], found.reshape(rows, width).astype(float), 1 / width)
        if not np.isfinite(values.max(1) if metric.logits else values).all():
            raise ValueError(f"{name} gives NaN or infinity")
        return Target(probabilities(values), None) if metric.logits else Target(values, metric)


def checked_algorithms(given: Any, variables: Mapping[str, Variable]) -> list[Algorithm]:
    """One function, which is named "algorithm", or a dict of them."""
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
        own = {n: v for n, v in variables.items() if takes_all or n in {a.name for a in named_only}}
        if not own:
            raise ValueError(f"the algorithm {name!r} takes none of the variables")
        found.append(Algorithm(name, function, own, takes_rows))
    return found
