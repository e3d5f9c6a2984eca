"""`effects`: how present each variable is in a layer, and how much the output uses it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.causal.estimates import BLOCKS, Estimate, Sums, checked_level
from rjax.causal.experiment import Experiment, fitted_metric
from rjax.causal.pairs import Pairs
from rjax.causal.probes import Probes
from rjax.numerics.devices import Tensor, library_of, product, take_rows
from rjax.numerics.pytree import show
from rjax.routing import advice
from rjax.routing.metric import checked_request
from rjax.routing.results import Routing
from rjax.sites.downstream import Downstream, from_arrays
from rjax.sites.edits import Subspace

_LEAST_CHANGE = 0.01  # of a variable's variance, or of the effect of unrelated rows
_MUCH_UNEXPLAINED = 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Effects:
    """What swaps in one layer do to the output, on held-out rows.

    Each figure is a float with an interval, `low` to `high`. Effects are E‖Δy‖²_M, as a share of
    that between unrelated rows.

    Attributes:
        present: By variable, the R² of a ridge probe on H.
        used: The effect of swapping the variable, with the others held fixed.
        control: The effect of changes of the same size, in random directions.
        layer: The effect of swapping all of H.
        unexplained: The effect of swapping what the variables leave of H, as a share of `layer`.
        alike: Groups of variables that are too alike to tell apart.
        tau: If the variables are the modes of a routing, their strengths.
        serial: Whether neighbouring rows were found alike, and so held out in stretches.
    """

    present: dict[str, Estimate]
    used: dict[str, Estimate]
    control: dict[str, Estimate]
    layer: Estimate
    unexplained: Estimate
    alike: tuple[tuple[str, ...], ...]
    tau: dict[str, float] | None = None
    serial: bool = False

    def __repr__(self) -> str:
        names = "tau", "present", "used", "control", "layer", "unexplained"
        fields = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return show("Effects", **fields, **({"advice": found} if (found := self.advice()) else {}))

    def table(self) -> list[dict[str, Any]]:
        """The effects as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `variable`, with `present`, `used` and `control`, the `_low` and `_high`
            end of each, and for a mode its `tau`.
        """
        return [
            {"variable": name, **({"tau": self.tau[name]} if self.tau else {})}
            | self.present[name].columns("present")
            | self.used[name].columns("used")
            | self.control[name].columns("control")
            for name in self.present
        ]

    def advice(self) -> list[str]:
        """What to know before reading these figures.

        Returns:
            A sentence or two for each thing, with its remedy.
        """
        return advice.spelled(self.sentences())

    def sentences(self) -> Iterator[str]:
        """The advice before its options are spelled."""
        if math.isnan(self.layer):
            yield "The output is the same for every pair of held-out rows, so no swap can show."
            return
        if math.isnan(self.layer.low):
            yield "The held-out rows or sequences are too few for intervals. Bring 16 or more."
        for group in self.alike:
            yield (
                f"The variables {', '.join(map(repr, group))} are too alike to tell apart, so one "
                "may get the credit for another. Bring rows on which they differ."
            )
        for name in (name for name, used in self.used.items() if math.isnan(used)):
            yield (
                f"The variable {name!r} is the same at matching positions of all sequences, so a "
                "swap never changes it. Pass the positions as separate rows."
            )
        if self.used and self.unexplained > _MUCH_UNEXPLAINED and self.layer > _LEAST_CHANGE:
            yield (
                "The variables leave over a tenth of the layer's effect unexplained. "
                "One that only correlates with what is missing can look used; name that too."
            )
        if self.serial:
            yield (
                "Neighbouring rows are alike, so they were held out in stretches. If you know "
                "which rows belong together, give groups=."
            )


def effects(
    variables: Mapping[str, ArrayLike] | Routing,
    h: ArrayLike,
    downstream: Downstream,
    *,
    metric: str | ArrayLike | None = None,
    mask: ArrayLike | None = None,
    groups: Any = None,
    held_out: float = 0.5,
    level: float = 0.9,
    key: Array | None = None,
) -> Effects:
    """Measure how present each variable is in H, and how much the output uses it.

    A ridge probe reads the variable, and its coefficients in the regression of H on all the
    variables write it. On held-out rows, the swap is h ← h + write · read(h′ − h), where h′ is
    another row, or the matching position of another sequence. It needs no derivative, and does not
    run under `jit`.

    Args:
        variables: By name, a value or a vector for each row or each sequence. Floats are
            quantities; integers, booleans and text are categories. Or a routing, whose decoder
            modes are then the variables "mode 0", "mode 1" and so on.
        h, downstream, metric, mask: As for `causal.route`. For "logits", effects are KL
            divergences. If `downstream` has an argument `rows`, it gets only `h[rows]`.
        groups: A label for each row or sequence, where those of one group depend on each other.
        held_out: The share of the rows to swap. The probes are fitted to the others.
        level: The intended coverage of each interval, given those probes.
        key: Chooses the split, the pairs and the controls. None is a fixed key.

    Returns:
        `Effects`: `present`, `used` and `control` by variable, and what they leave `unexplained`.

    Raises:
        ValueError: If a variable is constant or has the wrong length, or if `downstream` gives NaN
            or the wrong rows.

    Example:
        H holds b as clearly as a, and b correlates with Y at 0.9. But Y reads only a.

        >>> import numpy as np, rjax
        >>> a, noise = np.random.default_rng(0).normal(size=(2, 2000))
        >>> b = 0.9 * a + 0.44 * noise
        >>> e = rjax.causal.effects({"a": a, "b": b}, np.stack([a, b], 1), lambda h: h[:, 0])
        >>> print(f"{e.present['b']:.2f} {e.used['b']:.2f} {e.used['a']:.2f}")
        1.00 0.00 1.00
    """
    request, level, tau = checked_request(metric, None), checked_level(level), None
    if isinstance(h, Mapping):
        raise ValueError("h must be one layer; for all the layers of a model, use rjax.trace")
    model = from_arrays(h, downstream, mask, logits=request.metric == "logits")
    if isinstance(variables, Routing):
        scores = np.asarray(
            variables.scores(h=h, mask=model.sites["h"].positions.grid.mask).w_tilde
        )
        tau = {f"mode {j}": float(t) for j, t in enumerate(np.asarray(variables.tau)) if t > 0}
        variables = {name: scores[..., j] for j, name in enumerate(tau)}
    experiment = Experiment(model, variables, groups, held_out, key)
    swaps, sums = EffectSwaps(experiment, experiment.probes()), Sums()
    for pairs in experiment.pairs(fitted_metric(model, request, experiment.fitted)):
        swaps.add(sums, pairs, "h")
    return dataclasses.replace(swaps.result(sums, "h", level), tau=tau)


class EffectSwaps:
    """The swaps behind the `Effects` of every site."""

    def __init__(self, experiment: Experiment, probes: Mapping[str, Probes]) -> None:
        self._experiment, self._probes, self._names = experiment, probes, experiment.names
        self._each = {
            site: {name: fit.swap(name, self._names) for name in self._names}
            for site, fit in probes.items()
        }
        self._together = {site: fit.together(self._names) for site, fit in probes.items()}

    def add(self, sums: Sums, pairs: Pairs, site: str) -> None:
        """Run one site's swaps on a batch, and add their effects to `sums`."""
        run, differences = pairs.run, pairs.differences(site)
        pairs.add(sums, (site, "unrelated"), pairs.unrelated)
        whole = pairs.unrelated if run.model.carries_all(site) else pairs.effect(site, differences)
        pairs.add(sums, (site, "layer"), whole)
        if not self._names:
            return
        rest = differences - self._together[site].change(differences)
        pairs.add(sums, (site, "rest"), pairs.effect(site, rest))
        window, scored = run.window_of(site), self._experiment.fit_rows(run, site)
        for name, swap in self._each[site].items():
            columns = self._experiment.variables[site][name].columns(window)
            moved = np.sum((take_rows(columns, pairs.sources(site)) - columns) ** 2, -1)
            error, variance = self._probes[site].errors(name, run.rows(site), columns)
            pairs.add(sums, (site, name, "change"), moved, window.real)
            pairs.add(sums, (site, name, "error"), error, scored)
            pairs.add(sums, (site, name, "variance"), variance, scored)
            change = swap.change(differences)
            turned = self._turned(pairs.blocks, differences, swap, change)
            pairs.add(sums, (site, name, "used"), pairs.effect(site, change))
            pairs.add(sums, (site, name, "control"), pairs.effect(site, turned))

    def result(self, sums: Sums, site: str, level: float) -> Effects:
        def present(name: str) -> Estimate:
            if name in self._probes[site].constant:
                return Estimate()
            return sums.ratio((site, name, "error"), (site, name, "variance"), level).from_one()

        def effect(name: str, kind: str) -> Estimate:
            change, variance = (sums.total((site, name, each)) for each in ("change", "variance"))
            if change <= _LEAST_CHANGE * variance or name in self._probes[site].constant:
                return Estimate()
            return sums.ratio((site, name, kind), (site, "unrelated"), level)

        return Effects(
            {name: present(name) for name in self._names},
            {name: effect(name, "used") for name in self._names},
            {name: effect(name, "control") for name in self._names},
            sums.ratio((site, "layer"), (site, "unrelated"), level),
            sums.ratio((site, "rest" if self._names else "layer"), (site, "layer"), level),
            self._probes[site].alike(self._names) if self._names else (),
            serial=self._experiment.serial,
        )

    def _turned(
        self, blocks: np.ndarray, differences: Tensor, swap: Subspace, change: Tensor
    ) -> Tensor:
        """Return the change at its own size in each row, along each block's random directions."""
        xp, values, parts = library_of(change), product(differences, swap.read), []
        starts = np.flatnonzero(np.diff(blocks, prepend=-2)).tolist()
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            generator = self._experiment.generator(BLOCKS + blocks[start])
            parts.append(product(values[start:stop], generator.normal(size=swap.write.shape)))
        turned = xp.concat(parts)
        wanted, size = (xp.linalg.vector_norm(e, axis=-1, keepdims=True) for e in (change, turned))
        return turned * wanted / xp.where(size == 0, 1, size)
