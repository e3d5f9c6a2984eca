"""The steps of `route_stream`, for a loop of your own, and held-out evidence from a stream."""

from rjax.inputs.reservoir import sample
from rjax.routing.stream import State, finalize, init, merge, update
from rjax.stats.evaluate_stream import evaluate

__all__ = ["State", "evaluate", "finalize", "init", "merge", "sample", "update"]
