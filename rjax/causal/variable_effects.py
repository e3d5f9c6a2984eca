"""What swaps in one layer show of each variable: its figures, a word, and the reason for that."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from rjax.causal.directions import Direction
from rjax.causal.estimates import Estimate
from rjax.numerics.pytree import show
from rjax.routing import advice

USED, NOT_USED, CANNOT_TELL = "used", "not used", "cannot tell"
GIVEN, FOUND, ESTIMATED = "counterfactuals", "counterfactuals among the inputs", "named variables"
# Shares: the least use that counts; the most that an interval near 0 reaches; and the most of a
# site's effect that may be unexplained.
LEAST_USE, NEAR_ZERO, LITTLE_LEFT = 0.01, 0.02, 0.05


@dataclasses.dataclass(frozen=True, repr=False)
class Effects:
    """What swaps in one layer do to the output, on held-out rows.

    Each figure is a float with an interval, `low` to `high`. Effects are E‖Δy‖², as a share of that
    between unrelated rows.

    Attributes:
        present: By variable, the R² of a ridge probe on H.
        present_nonlinear: That of a kernel probe, for the variables where it is much higher.
        used: The effect through H of really changing the variable, with the others held fixed.
        control: What the noise of the fits would give for a variable with no effect.
        verdict: "used", "not used" or "cannot tell".
        reason: Why, in a sentence.
        basis: What `used` stands on: "counterfactuals", "counterfactuals among the inputs", or an
            estimate from the "named variables".
        layer: The effect of swapping all of H.
        unexplained: The share of that which the variables do not predict. NaN if counterfactuals
            were given for all of them.
        alike: Groups of variables that are too alike to tell apart.
        guesses: What rjax took for padding, repeats, counts and the like. They are in the advice.
        directions: Where each variable lies in H, with the edits `erase` and `set(value)`.
        tau: If the variables are the modes of a routing, their strengths.
        serial: Whether neighbouring rows were found alike, and so held out in stretches.
    """

    present: dict[str, Estimate]
    present_nonlinear: dict[str, Estimate]
    used: dict[str, Estimate]
    control: dict[str, Estimate]
    verdict: dict[str, str]
    reason: dict[str, str]
    basis: dict[str, str]
    layer: Estimate
    unexplained: Estimate
    alike: tuple[tuple[str, ...], ...]
    guesses: tuple[str, ...]
    serial: bool
    directions: dict[str, Direction]
    tau: dict[str, float] | None = None

    def __repr__(self) -> str:
        names = "tau", "present", "present_nonlinear", "used", "verdict", "basis"
        fields = {name: getattr(self, name) for name in names if getattr(self, name)}
        fields |= {"layer": self.layer, "unexplained": self.unexplained}
        return show("Effects", **fields, **({"advice": found} if (found := self.advice()) else {}))

    def table(self) -> list[dict[str, Any]]:
        """The effects as rows, for `pandas.DataFrame` or `csv.DictWriter`.

        Returns:
            A dict for each `variable`, with its `verdict` and `basis`; `present`, `used`, `control`
            and `present_nonlinear`, with the `_low` and `_high` end of each; and a mode's `tau`.
        """
        return [
            {"variable": name, **({"tau": self.tau[name]} if self.tau else {})}
            | self.present[name].columns("present")
            | self.used[name].columns("used")
            | self.control[name].columns("control")
            | self.present_nonlinear.get(name, Estimate()).columns("present_nonlinear")
            | {"verdict": self.verdict[name], "basis": self.basis[name]}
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
        yield from self.guesses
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
                f"The variable {name!r} is the same at matching positions of all sequences, or "
                "has too few rows in each class, so a swap never changes it. Pass the positions as "
                "separate rows, or bring more."
            )


def judged_use(
    used: Estimate,
    control: Estimate,
    basis: str,
    layer: Estimate,
    unexplained: Estimate,
    companions: list[str],
) -> tuple[str, str]:
    """Return a variable's verdict and the reason for it."""
    if math.isnan(used.low):
        return CANNOT_TELL, "The swaps that change it are too few for an interval."
    is_small = used < LEAST_USE and used.high < NEAR_ZERO
    if is_small and basis != ESTIMATED:
        return NOT_USED, "Really changing it hardly moves the output through this layer."
    if is_small and layer.high < NEAR_ZERO:
        return NOT_USED, "Swapping all of this layer hardly moves the output."
    if is_small and unexplained.high < LITTLE_LEFT:
        return NOT_USED, "It hardly moves the output, and the others explain the layer's effect."
    if is_small:
        return CANNOT_TELL, (
            f"No effect was found, but {unexplained:.0%} of the layer's is unexplained, and may "
            "come from this variable with one that is not named. Counterfactuals would tell."
        )
    if used < LEAST_USE or not used.low > control.high:
        return CANNOT_TELL, "Its effect is neither surely above noise nor near 0. Bring more rows."
    if companions:
        others = ", ".join(map(repr, companions))
        return CANNOT_TELL, f"It cannot change without {others}, so the effect is theirs together."
    if basis != ESTIMATED:
        return USED, "Really changing it moves the output through this layer."
    return USED, "It moves the output, unless it stands in for a variable that is not named."
