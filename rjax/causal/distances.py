"""Outputs as probabilities of classes."""

from rjax.numerics.devices import Tensor, library_of, to_host
from rjax.routing.metric import below_top, by_row


def are_probabilities(outputs: Tensor) -> bool:
    xp = library_of(outputs)
    sum_to_one = xp.all(xp.abs(xp.sum(outputs, axis=-1) - 1) < 1e-2)
    return bool(to_host(sum_to_one & (xp.min(outputs) >= 0)))


def softmax(logits: Tensor) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        powers = xp.exp(below_top(rows))
        return powers / xp.sum(powers, axis=-1, keepdims=True)

    xp = library_of(logits)
    return by_row(of_rows, logits)


def probabilities(outputs: Tensor) -> Tensor:
    """Return outputs over classes, from logits unless they are probabilities already."""
    return outputs if are_probabilities(outputs) else softmax(outputs)
