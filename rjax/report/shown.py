"""Numbers and users' text as a page shows them."""

import math
from typing import Any

from rjax.causal.estimates import Estimate

_LONGEST_TEXT = 60
# Unicode has a picture for each control character; a newline and a tab get plainer ones.
_VISIBLE = {code: 0x2400 + code for code in range(32)} | {10: ord("↵"), 9: ord("⇥"), 127: 0x2421}


def number(value: Any, digits: int = 3) -> str:
    if math.isinf(value):
        return "∞"
    return "–" if math.isnan(value) else f"{float(value):z.{digits}f}".replace("-", "−")


def with_interval(value: Estimate) -> str:
    ends = "" if math.isnan(value.low) else f" ({number(value.low)} to {number(value.high)})"
    return number(value) + ends


def visible(text: str, longest: float = _LONGEST_TEXT) -> str:
    shortened = text if len(text) <= longest else text[: int(longest) - 1] + "…"
    return shortened.translate(_VISIBLE)
