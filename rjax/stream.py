"""The steps of `route_stream`, for a loop of your own, and held-out evidence from a stream."""

from rjax.routing.streaming.finish import finalize
from rjax.routing.streaming.reservoir import sample
from rjax.routing.streaming.start import init
from rjax.routing.streaming.state import State
from rjax.routing.streaming.steps import merge, update
from rjax.stats.evaluate_stream import evaluate

__all__ = ["State", "evaluate", "finalize", "init", "merge", "sample", "update"]
