"""`effects`: how present each variable is in a layer, and how much the output uses it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.causal.counterfactuals import Counterfactual
from rjax.causal.estimates import Sums, checked_level
from rjax.causal.experiment import Experiment, fitted_metric
from rjax.causal.swaps import EffectSwaps
from rjax.causal.variable_effects import Effects
from rjax.routing.metric import checked_request
from rjax.routing.results import Routing
from rjax.sites.downstream import Downstream, from_arrays


def effects(
    variables: Mapping[str, ArrayLike] | Routing,
    h: ArrayLike,
    downstream: Downstream,
    *,
    against: Mapping[str, ArrayLike] | None = None,
    metric: str | ArrayLike | None = None,
    mask: ArrayLike | None = None,
    groups: Any = None,
    held_out: float = 0.5,
    level: float = 0.9,
    key: Array | None = None,
) -> Effects:
    """Measure how present each variable is in H, and how much the output uses it.

    `used` is how far Y moves when the variable really changes, the others stay, and only H is taken
    from the changed run. Without counterfactuals it is estimated from swaps between held-out rows.
    It needs no derivative, and does not run under `jit`.

    Args:
        variables: By name, a value or a vector for each row or each sequence. Floats are
            quantities; integers, booleans and text are categories; a masked array has missing
            values. Or a routing, whose decoder
            modes are then the variables "mode 0", "mode 1" and so on.
        h, downstream, metric, mask: As for `causal.route`. For "logits", effects are squared
            Hellinger distances. If `downstream` has an argument `rows`, it gets only `h[rows]`.
        against: For some variables, the H of the same rows with only that variable changed.
        groups: A label for each row or sequence, where those of one group depend on each other.
        held_out: The share of the rows to swap. The regressions are fitted to the others.
        level: The intended coverage of each interval.
        key: Chooses the split and the pairs. None is a fixed key.

    Returns:
        `Effects`: by variable, `present`, `used`, a `verdict` and its `reason`; and its entry of
        `directions`, which is fitted to all the rows.

    Raises:
        ValueError: If a variable is constant or has the wrong length, or if `downstream` gives NaN
            or the wrong rows.

    Example:
        H holds b as clearly as a, and b correlates with Y at 0.9. But Y reads only a.

        >>> import numpy as np, rjax
        >>> a, noise = np.random.default_rng(0).normal(size=(2, 2000))
        >>> b = 0.9 * a + 0.44 * noise
        >>> e = rjax.causal.effects({"a": a, "b": b}, np.stack([a, b], 1), lambda h: h[:, 0])
        >>> print(f"{e.present['b']:.2f} {e.used['b']:.2f} {e.used['a']:.2f}", e.verdict)
        1.00 0.00 1.00 {'a': 'used', 'b': 'not used'}
    """
    request, level, tau = checked_request(metric, None), checked_level(level), None
    if isinstance(h, Mapping):
        raise ValueError("h must be one layer; for all the layers of a model, use rjax.trace")
    model = from_arrays(h, downstream, mask, logits=request.metric == "logits")
    real = model.sites["h"].positions.grid.mask
    if isinstance(variables, Routing):
        scores = np.asarray(variables.scores(h=h, mask=real).w_tilde)
        tau = {f"mode {j}": float(t) for j, t in enumerate(np.asarray(variables.tau)) if t > 0}
        variables = {name: scores[..., j] for j, name in enumerate(tau)}
    if not isinstance(against, Mapping | None):
        raise ValueError("against must be a dict from the names of variables to their changed h")
    changed = {}
    for name, other in (against or {}).items():
        if np.shape(other) != np.shape(h):
            raise ValueError(f"against[{name!r}] has shape {np.shape(other)}, and h {np.shape(h)}")
        changed[name] = Counterfactual(from_arrays(other, downstream, real, logits=model.logits))

    experiment, sums = Experiment(model, variables, groups, held_out, key), Sums()
    pairing = experiment.pairing(experiment.tested, experiment.generator(1))
    swaps = EffectSwaps(experiment, experiment.probes(), pairing, experiment.weighed(changed))
    for pairs in experiment.pairs(fitted_metric(model, request, experiment.fitted), pairing):
        swaps.add(sums, pairs, "h")
    directions = experiment.directions(experiment.probes(on_all=True).get("h"))
    return dataclasses.replace(swaps.result(sums, "h", level), directions=directions, tau=tau)
