"""`contrast`: which layers and heads carry the change from each input to its counterfactual."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rjax.causal.distances import Metric, probabilities
from rjax.causal.estimates import BLOCKS, Sums, checked_level
from rjax.causal.networks import require_finite
from rjax.causal.traces import Contrast
from rjax.inputs.arguments import require_count
from rjax.kernels.gradients import Gradients
from rjax.routing.gradients import checked_request
from rjax.workflows.networks.traced_model import At, Data, ModelRun, TracedModel

CHECKED = 5  # of the layers, and of the heads


def contrast(
    model: Any,
    inputs: Any,
    against: Any,
    *,
    layers: str | Sequence[str] | None = None,
    y: str | Callable[..., Any] | None = None,
    at: At = "all",
    checked: int = CHECKED,
    metric: Any = None,
    mask: Any = None,
    level: float = 0.9,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Contrast]:
    """Rank layers and attention heads by how much of a change in the inputs they carry to Y.

    The estimate is g·(h′ − h), from one backward pass for all of them, where g is the gradient of Y
    along its own change. A derivative misses what saturates, so the top ones are swapped too.

    Args:
        model, inputs, against, layers, y, at, metric, mask, level, options: As for `trace`. A Linen
            module must be bound to its variables.
        checked: How many of the top layers, and of the top heads, to check by a real swap.

    Returns:
        By name, the largest first, the `estimate` as a share of the whole change in Y; and for the
        top ones, the share when `swapped`. Each has an interval, `low` to `high`.

    Example:
        >>> import numpy as np, rjax
        >>> from flax import nnx
        >>> model = rjax.models.MLP(3, 1, widths=[16], rngs=nnx.Rngs(0))
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> print(f"{rjax.contrast(model, x, -x, layers='hidden.0')['hidden.0'].estimate:.2f}")
        1.00
    """
    request, data = checked_request(metric, None), Data.of(inputs, mask)
    logits = None if metric is None else request.metric == "logits"
    chosen = {"layers": layers, "y": y, "at": at, "logits": logits, "batch_size": None}
    against, subject = (
        aligned_with(data, against, mask),
        TracedModel(model, None, data, options or {}, **chosen),
    )
    given = request, checked_level(level), require_count("checked", checked, 0)
    return contrasts(subject, against, np.arange(len(data)), *given, lambda line: None)


def aligned_with(data: Data, given: Any, mask: Any) -> Data:
    has_own = isinstance(given, Mapping) and "attention_mask" in given
    against = Data.of(given, None if has_own else mask, "against")
    if against.first.shape != data.first.shape:
        raise ValueError(f"against has shape {against.first.shape}, and inputs {data.first.shape}")
    if (
        data.mask is not None
        and (unlike := (data.mask != against.mask).reshape(len(data), -1).any(1)).any()
    ):
        raise ValueError(
            f"against must line up with the inputs token for token, but {unlike.sum():,} sequences "
            f"differ in length, first number {unlike.argmax()}"
        )
    return against


def contrasts(
    model: TracedModel,
    against: Data,
    units: np.ndarray,
    request: Gradients,
    level: float,
    checked: int,
    progress: Callable[[str], None],
) -> dict[str, Contrast]:
    """Nothing is fitted, so all pairs count. Those that share one of the `units` share a block."""
    heads = [name for name in model.instrument.heads if name not in model.layers]
    sites, sums, metric = [*model.layers, *heads], Sums(), None
    real, runner = model.real.reshape(len(units), -1), model.runner(sites)
    parts = model.network.parts(np.flatnonzero(real.any(1)))

    def pairs(title: str, linearize: bool) -> Iterator[tuple]:
        nonlocal metric
        for number, index in enumerate(parts):
            progress(f"{title}: {number + 1} of {len(parts)}")
            other = ModelRun(model, runner, against, index, False)
            run = ModelRun(model, runner, model.data, index, linearize)
            counted = model.network.counted(index, run)
            for each in (run, other):
                require_finite(each.y, counted, logits=model.logits)
            own = [np.where(counted[:, None], each.y, 0) for each in (run, other)]
            metric = metric or Metric.of(
                request.but(metric="logits") if model.logits else request,
                np.vstack([y[counted] for y in own]),
            )
            yield run, other, _direction(*own, metric), units[index] % BLOCKS  # pyright: ignore[reportCallIssue]

    def add(
        name: object, direction: np.ndarray, new: np.ndarray, old: np.ndarray, blocks: np.ndarray
    ) -> None:
        with np.errstate(invalid="ignore"):  # padding and masked logits
            terms = np.where(direction == 0, 0, direction * (new - old))
        sums.add(name, terms.reshape(len(blocks), -1).sum(1), blocks)

    for run, other, direction, blocks in pairs("Ranking by gradients", True):
        add("whole", direction, other.y, run.y, blocks)
        for name, gradient in run.gradients(direction).items():
            add(name, np.nan_to_num(gradient), other.states[name], run.states[name], blocks)
    if not sums.total("whole"):
        raise ValueError("y is the same for against as for the inputs, so there is nothing to rank")

    ranked = sorted(sites, key=lambda name: -abs(sums.total(name)))
    kinds = ([n for n in ranked if (n in model.instrument.heads) == kind] for kind in (False, True))
    top = [name for kind in kinds for name in kind[:checked]]
    for run, other, direction, blocks in pairs("Checking by swaps", False) if top else ():
        for name in top:
            y = run.changed(name, other.states[name] - run.states[name])
            add((name, "swapped"), direction, y, run.y, blocks)
    return {
        name: Contrast(
            sums.estimate(np.divide, [name, "whole"], level),
            sums.estimate(np.divide, [(name, "swapped"), "whole"], level) if name in top else None,
        )
        for name in ranked
    }


def _direction(y: np.ndarray, other: np.ndarray, metric: Metric) -> np.ndarray:
    """c, where c·(y′ − y) is the distance of the two: for logits, their symmetric KL divergence."""
    if metric.logits:
        return probabilities(other) - probabilities(y)
    if y.shape[1] == 1:
        return np.sign(other - y)
    return other - y if metric.root is None else (other - y) @ metric.root @ metric.root.T
