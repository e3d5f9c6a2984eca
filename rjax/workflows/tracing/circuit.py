"""`circuit`: which edges of a transformer carry a change in its inputs, and what each carries."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.causal.carrying import paired_variables
from rjax.causal.changes import STEPS, Changes
from rjax.causal.circuit_search import Asked, Search
from rjax.causal.circuits import Circuit
from rjax.causal.estimates import checked_level
from rjax.causal.stretches import Stretches, changed_tokens
from rjax.inputs.arguments import require_count, seed_from
from rjax.inputs.categories import group_codes
from rjax.routing.metric import checked_request
from rjax.sites.adapter import Module, adapter_for
from rjax.sites.architectures import no_circuit
from rjax.sites.edges import checked_wiring
from rjax.sites.inputs import Inputs
from rjax.sites.model import Model
from rjax.sites.opening import Choice, opened
from rjax.sites.positions import At
from rjax.sites.wiring import Wiring
from rjax.workflows.tracing.contrast import counterfactuals
from rjax.workflows.tracing.input_view import input_views

ROUTED, TOLERANCE = 8, 0.2


def circuit(
    model: Module,
    inputs: Any,
    against: Any,
    *,
    y: Callable[..., Any] | None = None,
    y_at: At | None = None,
    variables: Mapping[str, tuple[Any, Any]] | None = None,
    positions: Mapping[str, At] | None = None,
    routed: int | Sequence[tuple[str, str]] = ROUTED,
    steps: int = STEPS,
    tolerance: float = TOLERANCE,
    metric: Any = None,
    mask: Any = None,
    groups: Any = None,
    held_out: float = 0.5,
    level: float = 0.9,
    batch_size: int | None = None,
    options: Mapping[str, Any] | None = None,
    progress: Callable[[str], None] | None = None,
    key: Array | None = None,
) -> Circuit:
    """Find the edges of a transformer that carry a change in its inputs, and what each carries.

    An edge goes from the input, a head or an MLP to a head's query, key or value, an MLP or the
    output. Its score is g·Δ, where Δ is the change in what its source writes, and g the gradient
    through its target alone, averaged along the line between the two inputs' embeddings. Δ is
    regressed on the variables' changes, which splits the score. Then the largest edges are run on
    other pairs, with every other edge taken from the counterfactuals, to find how few will do.

    Args:
        model: One that is built like GPT-2, GPT-NeoX, Llama, Gemma or BERT, in PyTorch; or a
            `models.Transformer`.
        inputs, against, y, y_at, metric, mask, groups, held_out, level, batch_size, options: As for
            `trace`, but `y` is no layer. Pairs of unlike length are left out.
        variables: By name, a pair: its values for the inputs, and for `against`.
        positions: Names for some positions, each as `at` takes them. None is each position if the
            sequences line up, and else stretches around the tokens that change.
        routed: How many of the kept edges get a `routing`; or those edges, as (source, target).
        steps: The points on that line. 0 takes the gradient at the inputs.
        tolerance: How far from 1 the faithfulness of the kept edges may be.
        progress, key: As for `trace`.

    Returns:
        A `Circuit`, with all `edges`, those `kept`, and their `faithfulness`.

    Raises:
        ValueError: For a model that is built in another way, with the reason.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.Transformer(2, 3, depth=1, width=8, rngs=nnx.Rngs(0))
        >>> tokens = np.random.default_rng(0).integers(2, size=(64, 3))
        >>> flipped, first = tokens ^ [1, 0, 0], tokens[:, 0]
        >>> c = rjax.circuit(model, tokens, flipped, variables={"first": (first, 1 - first)})
        >>> edge = c.edges["input", "blocks.0.attention.heads.0.v"]
        >>> print(len(c.edges), f"{edge.carries['first']:.2f}")
        8 1.00
    """
    request = checked_request(metric, None)
    adapter, given = adapter_for(model, options or {}), Inputs.of(inputs, mask)
    logits = None if metric is None else request.metric == "logits"
    subject = opened(adapter, given, Choice(None, y, "all", y_at, logits, batch_size))
    others = counterfactuals(subject, against, mask)
    units = (
        np.arange(len(given)) if groups is None else np.asarray(group_codes(groups, len(given))[0])
    )
    settings = Settings(positions, routed, steps, tolerance, held_out, level, key)
    plan = Prepared.of(model, subject, others, {} if variables is None else variables, settings)
    return plan.found(Changes(plan.model, others, units, request, progress or (lambda line: None)))


class Settings(NamedTuple):
    """Those of `circuit`."""

    positions: Mapping[str, At] | None
    routed: int | Sequence[tuple[str, str]]
    steps: int
    tolerance: float
    held_out: float
    level: float
    key: Array | None


class Prepared(NamedTuple):
    """A search whose arguments are checked, so that a trace can refuse it before any work."""

    model: Model
    wiring: Wiring
    asked: Asked
    held_out: float

    @staticmethod
    def of(
        network: Module, model: Model, against: Inputs, variables: Any, given: Settings
    ) -> "Prepared":
        wiring = checked_wiring(model, network)
        name, site = next(iter(model.sites.items()))
        if (grid := site.positions.grid).mask.ndim != 2:
            raise no_circuit(network, "its layers have no axis of positions")
        model = dataclasses.replace(
            model, sites={name: site._replace(positions=grid.whole)}, entries={}
        )
        if not isinstance(given.positions, Mapping | None):
            raise ValueError(
                f"positions must be a dict from names to positions, not {given.positions!r:.60}"
            )
        for option in ("tolerance", "held_out"):
            if not isinstance(value := getattr(given, option), int | float) or not 0 < value < 1:
                raise ValueError(f"{option} must be a share between 0 and 1, not {value!r}")
        asked = Asked(
            paired_variables(variables, model, grid),
            Stretches.of(grid, changed_tokens(grid, model.inputs, against), given.positions),
            grid.whole,
            input_views(model, None)[name],
            [wiring.number_of(each) for each in given.routed]
            if isinstance(given.routed, Sequence)
            else require_count("routed", given.routed, 0),
            require_count("steps", given.steps, 0),
            given.tolerance,
            checked_level(given.level),
            np.asarray(seed_from(given.key)),
        )
        return Prepared(model, wiring, asked, given.held_out)

    def found(self, changes: Changes) -> Circuit:
        usable, against = self.model.live, changes.against
        if against.matches is not None:
            usable = usable & (against.extents == self.model.inputs.extents)
            left_out = f"{np.sum(self.model.live & ~usable):,} pairs differ in length"
            changes.guesses.append(f"{left_out}, and are left out of the circuit.")
        generator = np.random.default_rng([0, *self.asked.seed.tolist()])
        if len(units := generator.permutation(np.unique(changes.units[usable]))) < 2:
            raise ValueError(
                f"a circuit needs 2 different pairs or groups whose two sequences have the same "
                f"length, to hold some out, and there are {len(units)}"
            )
        is_tested = np.isin(
            changes.units, units[: np.clip(round(self.held_out * len(units)), 1, len(units) - 1)]
        )
        ranked, tested = (
            generator.permutation(np.flatnonzero(usable & s)) for s in (~is_tested, is_tested)
        )
        return Search(changes, self.wiring, self.asked, ranked, tested).circuit()
