"""`contrast`: which layers and heads carry the change from each input to its counterfactual."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rjax.causal.changes import STEPS, Changes
from rjax.causal.dictionaries import dictionaries_for
from rjax.causal.estimates import checked_level
from rjax.causal.rankings import Checks, Ranking, ranked
from rjax.inputs.arguments import require_count
from rjax.routing.metric import checked_request
from rjax.sites.adapter import Module, adapter_for
from rjax.sites.inputs import MASK, Inputs, alignment
from rjax.sites.model import Model
from rjax.sites.opening import Choice, opened
from rjax.sites.positions import At, SeveralAt

CHECKED = 5  # of the layers, and of the heads


def contrast(
    model: Module,
    inputs: Any,
    against: Any,
    *,
    layers: str | Sequence[str] | None = None,
    y: str | Callable[..., Any] | None = None,
    at: SeveralAt = "all",
    y_at: At | None = None,
    dictionary: Any = None,
    steps: int = STEPS,
    checked: int = CHECKED,
    metric: Any = None,
    mask: Any = None,
    level: float = 0.9,
    batch_size: int | None = None,
    options: Mapping[str, Any] | None = None,
) -> Ranking:
    """Rank layers and attention heads by how much of a change in the inputs they carry to Y.

    The estimate is g·(h′ − h), where g is the gradient of Y along its own change, averaged along
    the line between the two inputs or their embeddings. Each backward pass serves all the sites.
    The top ones are swapped for real, and then further ones for as long as the two disagree.

    Args:
        model, inputs, against, layers, y, at, y_at, metric, mask, level, batch_size, options: As
            for `trace`.
        dictionary: Features of the `layers` to rank too. A pair of functions, (encode, decode),
            on rows with their features last, gives "h.6.features.17", and "h.6.error" for what they
            do not rebuild. "neurons" gives "h.6.neurons.17". A dict has one for each layer.
        steps: The points on that line. 0 takes the gradient at the inputs.
        checked: How many layers, heads and features to swap at a time. 0 swaps none.

    Returns:
        A `Ranking`: by name, the largest first, the `estimate` as a share of the whole change in Y;
        and for the top ones, the share when `swapped`. Each has an interval, `low` to `high`.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 1, widths=[16], rngs=nnx.Rngs(0))
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> print(f"{rjax.contrast(model, x, -x, layers='hidden.0')['hidden.0'].estimate:.2f}")
        1.00
    """
    request, level = checked_request(metric, None), checked_level(level)
    logits = None if metric is None else request.metric == "logits"
    choice = Choice(layers, y, at, y_at, logits, batch_size, heads=True, entries=True)
    subject = opened(adapter_for(model, options or {}), Inputs.of(inputs, mask), choice)
    others, units = counterfactuals(subject, against, mask), np.arange(len(subject.inputs))
    checks = Checks(require_count("steps", steps, 0), require_count("checked", checked, 0), level)
    return ranked(
        Changes(subject, others, units, request), checks, dictionaries_for(dictionary, subject)
    )


def counterfactuals(model: Model, against: Any, mask: Any) -> Inputs:
    """Return the inputs `against`, lined up with the model's own token for token."""
    inputs, has_mask = model.inputs, isinstance(against, Mapping) and MASK in against
    others = Inputs.of(against, None if has_mask else mask, "against")
    if (shape := others.arguments.first.shape) != inputs.arguments.first.shape:
        raise ValueError(f"against has shape {shape}, and inputs {inputs.arguments.first.shape}")
    others = model.adapter.completed(others).but(any_length=inputs.any_length)
    if model.trims and (others.extents != inputs.extents).any():
        return others.but(matches=_matches(inputs, others))
    if inputs.any_length:
        unlike = others.extents != inputs.extents
    else:
        masks = (np.ones(1, bool) if each.mask is None else each.mask for each in (inputs, others))
        unlike = np.not_equal(*masks)
    if (unlike := unlike.reshape(len(unlike), -1).any(1)).any():
        raise ValueError(
            f"against must line up with the inputs token for token, but {unlike.sum():,} sequences "
            f"differ in length, first number {unlike.argmax()}"
        )
    return others


def _matches(inputs: Inputs, others: Inputs) -> np.ndarray:
    tokens, changed = inputs.summary(), others.summary()
    matches = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
    for row in np.flatnonzero(others.extents != inputs.extents):
        found = alignment(tokens[row, : inputs.extents[row]], changed[row, : others.extents[row]])
        if found is None:
            raise ValueError(
                f"sequence {row} of against has another length, and shares no start or end"
            )
        matches[row, : len(found)] = found
    return matches
