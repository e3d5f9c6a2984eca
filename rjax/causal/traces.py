"""What a trace finds: each layer's two routings, and what is present there beside what is used."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rjax.causal.circuits import Circuit
from rjax.causal.estimates import Estimate, Extreme
from rjax.causal.maps import Map
from rjax.causal.rankings import Ranking
from rjax.causal.variable_effects import Effects
from rjax.causal.verdicts import Interchange
from rjax.numerics.pytree import show
from rjax.routing import advice
from rjax.routing.results import Routing


@dataclasses.dataclass(frozen=True, repr=False)
class LayerTrace:
    """One layer. Each figure has an interval, `low` to `high`.

    Attributes:
        observed, causal: The two routings, on the fitted rows. They share their encoder.
        encoder, decoder: The held-out correlation of each mode of the observed routing.
        effects: Those of the variables, and of the whole layer.
        by_modes, by_components: The effect of swapping only the causal modes, or only as many
            principal components.
        highest, lowest: For each causal mode, the held-out rows at that end.
    """

    observed: Routing
    causal: Routing
    encoder: list[Estimate]
    decoder: list[Estimate]
    effects: Effects
    by_modes: Estimate
    by_components: Estimate
    highest: list[list[Extreme]]
    lowest: list[list[Extreme]]

    def __repr__(self) -> str:
        shown = {"present": self.present, "used": self.used, "tau": self.causal.tau}
        return show("LayerTrace", **shown, variables=list(self.effects.used))

    @property
    def present(self) -> Estimate:
        """How well Y can be read here: the held-out correlation of the first observed mode."""
        return self.decoder[0]

    @property
    def used(self) -> Estimate:
        """The effect of swapping the whole layer, as a share of that between unrelated rows."""
        return self.effects.layer

    @property
    def has_x(self) -> bool:
        """Whether the layer's rows had an X. If not, σ and R are NaN."""
        return not np.isnan(self.causal.sigma).all()

    def sentences(self) -> Iterator[str]:
        """The advice before its options are spelled."""
        if problems := list(dict.fromkeys(self.causal.problems() + self.observed.problems())):
            yield f"No convergence, so do not trust the routings: {'; '.join(problems)}."
        if (traits := self.causal.h.traits) is not None and traits.constant:
            yield "The layer is the same in every row, so it has no modes."
        if self.has_x:
            yield from advice.about_pair("encoder", self.causal.encoder, self.causal.sigma)
        else:
            yield (
                "The inputs have no row for each of the layer's, so there is no X, σ or R. "
                "{From Python, x=|x=} gives one."
            )
        yield from advice.about_pair("decoder", self.causal.decoder, self.causal.tau)
        yield from advice.about_noise(self.causal.noise, self.causal.tau)
        yield from self.effects.sentences()


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """The fields of a `Trace`."""

    layers: dict[str, LayerTrace]
    interchange: Interchange | None
    contrasts: Ranking
    similarity: np.ndarray
    control: "Findings | None"
    settings: dict[str, Any]
    maps: dict[str | None, Map] = dataclasses.field(default_factory=dict)
    circuit: Circuit | None = None

    def __repr__(self) -> str:
        fields = {
            name: {site: getattr(layer, name) for site, layer in self.layers.items()}
            for name in ("present", "used")
        }
        return show("Trace", **fields, **({"verdict": self.verdict} if self.verdict else {}))

    @property
    def verdict(self) -> str | None:
        """That of `interchange`, if algorithms were given."""
        return self.interchange and self.interchange.verdict

    def table(self) -> list[dict[str, Any]]:
        """The trace as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            For each `layer`, a dict for all of it, whose `variable` is None, and one for each
            variable. They have the columns of `Effects.table`.
        """
        rows = []
        for name, layer in self.layers.items():
            whole = layer.present.columns("present") | layer.used.columns("used")
            whole |= Estimate().columns("control") | Estimate().columns("present_nonlinear")
            rows.append({"layer": name, "variable": None, **whole, "verdict": None, "basis": None})
            rows += [{"layer": name} | row for row in layer.effects.table()]
        return rows

    def advice(self) -> list[str]:
        """What to know before reading the trace.

        Returns:
            A sentence or two for each thing, after the layers that it holds for unless that is all.
        """
        return advice.spelled(self.sentences())

    def sentences(self) -> Iterator[str]:
        """The advice before its options are spelled. That on single modes stays with its layer."""
        guesses = {g: None for layer in self.layers.values() for g in layer.effects.guesses}
        yield from (g for g in guesses if all(g in e.effects.guesses for e in self.layers.values()))
        places: dict[str, list[str]] = {}
        for name, layer in self.layers.items():
            for sentence in dict.fromkeys(layer.sentences()):
                if not sentence.startswith(advice.ON_SINGLE_MODES):
                    places.setdefault(sentence, []).append(name)
        for sentence, names in places.items():
            yield sentence if len(names) == len(self.layers) else f"{', '.join(names)}: {sentence}"
        yield from self.contrasts.sentences()
        yield from self.circuit.sentences() if self.circuit else ()
        is_bare = not next(iter(self.layers.values())).effects.used
        if (
            is_bare
            and not self.maps
            and all(math.isclose(e.used, 1, abs_tol=0.02) for e in self.layers.values())
        ):
            yield (
                "All of the computation passes through each of these layers, so swapping a whole "
                "one changes everything. Variables, single positions, MLPs or heads say more."
            )
