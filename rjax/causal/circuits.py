"""What `circuit` finds: a transformer's edges, what each carries, and the fewest that suffice."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from rjax.causal.carrying import REST
from rjax.causal.estimates import Estimate, Extreme, extremes_in, with_margin
from rjax.numerics.pytree import show
from rjax.routing import advice
from rjax.routing.results import Routing
from rjax.sites.names import HEADS

_SHOWN, _INCOMPLETE, _LARGE_MISFIT, _LARGE_EDGE = 8, 0.25, 0.5, 0.15


def brief(name: str) -> str:
    """Return a source or a target as papers write it: "9.6.q" for a head's query, or "MLP 3"."""
    block, *others = re.findall(r"(?<![^.])\d+(?![^.])", name)[-1 - (HEADS in name) :] or [None]
    if block is None:
        return name
    return f"{block}.{name.rpartition(HEADS)[2]}" if others else f"MLP {block}"


class Edge(NamedTuple):
    """The direct path from what a `source` writes to the stream to what a `target` reads there.

    Attributes:
        score: g·Δ, as a share of the change in Y. It is negative if the edge works against that.
        carries: By variable, the share of the score that goes with that variable's change.
        rest: The share that goes with none of them, at least not linearly.
        positions: The score by stretch of positions.
        examples: The pairs and positions at which it does most.
        routing: For the edges that were `routed`, the causal routing from X through the source's
            output to Y by this edge alone.
    """

    source: str
    target: str
    score: Estimate
    carries: dict[str, Estimate]
    rest: Estimate
    positions: dict[str, float]
    examples: list[Extreme]
    routing: Routing | None

    def __repr__(self) -> str:
        shares = "".join(f", {name} {share:z.2f}" for name, share in self.carries.items())
        return f"Edge({self.source} → {self.target}: {self.score!r}{shares})"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Edges(Sequence[Edge]):
    """A sequence of `Edge`, the largest first. `edges[source, target]` is that one."""

    sources: Sequence[str]
    targets: Sequence[str]
    positions: Sequence[str]
    variables: Sequence[str]
    ends: np.ndarray  # (edges, 2): the numbers of the source and the target
    shares: np.ndarray  # (edges, the score and each variable and the rest, its value and margin)
    by_position: np.ndarray
    examples: np.ndarray
    routings: Mapping[tuple[str, str], Routing]

    def __post_init__(self) -> None:
        for name in ("ends", "shares", "by_position", "examples"):  # `load` gives arrays of JAX
            object.__setattr__(self, name, np.asarray(getattr(self, name)))

    def __len__(self) -> int:
        return len(self.ends)

    def __repr__(self) -> str:
        lines = [f"  {edge!r}," for edge in self[:_SHOWN]]
        return "\n".join([f"{len(self):,} edges: [", *lines, *["  …"] * (len(self) > _SHOWN), "]"])

    @overload
    def __getitem__(self, key: int | tuple[str, str]) -> Edge: ...
    @overload
    def __getitem__(self, key: slice) -> "Edges": ...
    def __getitem__(self, key: int | slice | tuple[str, str]) -> "Edge | Edges":  # pyright: ignore[reportIncompatibleMethodOverride]
        if isinstance(key, slice):
            return self.chosen(key)
        number = self._numbers[key] if isinstance(key, tuple) else key
        names = self._names(number)
        score, *carried, rest = (with_margin(*each) for each in self.shares[number].tolist())
        positions = dict(zip(self.positions, self.by_position[number].tolist(), strict=True))
        carries, examples = dict(zip(self.variables, carried, strict=True)), self.examples[number]
        return Edge(
            *names, score, carries, rest, positions, extremes_in(examples), self.routings.get(names)
        )

    def chosen(self, index: slice | np.ndarray) -> "Edges":
        names = "ends", "shares", "by_position", "examples"
        return dataclasses.replace(self, **{name: getattr(self, name)[index] for name in names})

    def table(self) -> list[dict[str, Any]]:
        """The edges as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each, with its `source`, `target`, `score`, the `position` where that is
            largest, and with variables `carries V` and `the rest`. Each figure has its `_low` and
            `_high` end.
        """
        rows = []
        for edge in self:
            row = {"source": edge.source, "target": edge.target} | edge.score.columns("score")
            row["position"] = max(edge.positions, key=lambda name: abs(edge.positions[name]))
            for name, share in edge.carries.items():
                row |= share.columns(f"carries {name}")
            rows.append(row | (edge.rest.columns(REST) if edge.carries else {}))
        return rows

    def _names(self, number: int) -> tuple[str, str]:
        return self.sources[int(self.ends[number, 0])], self.targets[int(self.ends[number, 1])]

    @functools.cached_property
    def _numbers(self) -> dict[tuple[str, str], int]:
        return {self._names(number): number for number in range(len(self))}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """The edges of a transformer that carry the change from some inputs to their counterfactuals.

    Attributes:
        edges: All of them, the largest first.
        kept: The fewest that were found faithful. They are the largest, where a negative score
            counts half, less any that lie on no path from the input to the output.
        faithfulness: By the number of edges, for each such circuit that was run on the held-out
            pairs: how much of the change it gives, if all other edges carry the counterfactual.
        random: The same for as many edges drawn at random.
        misfit: How far the kept edges are from the model in a single pair, on average, as a share
            of the change. Errors of either sign cancel in the faithfulness, but not here.
        input_share: The sum of the scores of the input's edges, which should be 1.
        alike: Groups of variables that change together, and cannot be told apart.
        pairs: How many were ranked on, and how many held out.
        guesses: What rjax took for repeats and the like. They are in the advice.
    """

    edges: Edges
    kept: Edges
    faithfulness: dict[int, Estimate]
    random: dict[int, Estimate]
    misfit: Estimate
    input_share: Estimate
    alike: tuple[tuple[str, ...], ...]
    pairs: tuple[int, int]
    guesses: tuple[str, ...]

    def __repr__(self) -> str:
        count, found = len(self.kept), self.advice()
        fields = {"faithfulness": self.faithfulness[count], "random": self.random[count]}
        return show("Circuit", **fields, kept=self.kept, **({"advice": found} if found else {}))

    def table(self) -> list[dict[str, Any]]:
        """All edges as rows.

        Returns:
            Those of `Edges.table`, with whether each is `kept`.
        """
        kept = {(edge.source, edge.target) for edge in self.kept}
        return [
            row | {"kept": (row["source"], row["target"]) in kept} for row in self.edges.table()
        ]

    def advice(self) -> list[str]:
        """What to know before reading the circuit.

        Returns:
            A sentence or two for each thing, with its remedy.
        """
        return advice.spelled(self.sentences())

    def sentences(self) -> Iterator[str]:
        """The advice before its options are spelled."""
        yield from self.guesses
        if math.isnan(self.faithfulness[len(self.kept)].low):
            yield "The pairs are too few for intervals. Bring 8 or more."
        if abs(self.input_share - 1) > _INCOMPLETE:
            yield (
                f"The scores of the input's edges add up to {self.input_share:.2f}, and not 1, so "
                "the gradients miss a sharp turn in Y. The faithfulness is measured all the same. "
                "{Bring more pairs.|Raise steps=, or bring more pairs.}"
            )
        kept = {(edge.source, edge.target) for edge in self.kept}
        large = itertools.takewhile(lambda edge: abs(edge.score) > _LARGE_EDGE, self.edges)
        for edge in itertools.islice((e for e in large if (e.source, e.target) not in kept), 1):
            yield (
                f"The edge {brief(edge.source)} → {brief(edge.target)} scores {edge.score:.2f}, "
                "but the kept ones are faithful without it. The model uses more than those."
            )
        if self.misfit > _LARGE_MISFIT:
            yield (
                "The circuit is faithful on average, but in a single pair it is off by "
                f"{self.misfit:.0%} of the change. {{From Python, a|A}} lower tolerance= keeps "
                "more edges."
            )
