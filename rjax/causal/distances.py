"""How far apart two outputs are, row by row."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from rjax.inputs.downstream import require_width
from rjax.kernels.gradients import Gradients
from rjax.numerics import backend
from rjax.numerics.backend import compiled, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.linalg import matmul
from rjax.numerics.whitening import whitening

_CACHED = 2**18  # logits at a time


class Metric(NamedTuple):
    """M = `root` rootᵀ, where None is the identity; or for `logits`, twice the KL divergence."""

    root: Any
    logits: bool

    @staticmethod
    def of(request: Gradients, outputs: np.ndarray) -> "Metric":
        """The default whitens these real rows of Y, with the default ridge of `route`."""
        require_width(request.metric or "", request.matrix, outputs.shape[1])
        if request.metric == "covariance":
            return Metric(np.asarray(_whitener(outputs)), False)
        root = None if request.matrix is None else np.linalg.cholesky(np.asarray(request.matrix))
        return Metric(root, request.metric == "logits")

    def __call__(self, first: Any, second: Any, counted: np.ndarray, sources: Any = None) -> Any:
        """From each `counted` row of `first` to that of `second`, or to its row `sources`."""
        own, found = np.flatnonzero(counted), np.zeros(len(counted))
        other = own if sources is None else sources[own]
        if self.logits:
            with backend.host():
                found[own] = _twice_kl(first, second, own, other)
        else:
            change = first[own] - second[other]
            found[own] = np.sum((change if self.root is None else change @ self.root) ** 2, 1)
        return found


@compiled()
def _whitener(outputs: Any) -> Array:
    centered = xp.asarray(outputs - outputs[0], xp.result_type(outputs.dtype, np.float32))
    centered = centered - centered.mean(0)
    covariance = matmul(centered.T, centered) / len(centered)
    return whitening(covariance, 0.1 * len(centered) ** -0.5 * xp.trace(covariance)).matrix


def _twice_kl(first: Any, second: Any, own: np.ndarray, other: np.ndarray) -> Any:
    def of(index: Any) -> Any:
        (a, powers, total), (b, _, others) = (
            _shifted(first[own[index]]),
            _shifted(second[other[index]]),
        )
        a -= b
        if not np.isfinite(terms := np.einsum("ij,ij->i", powers, a)).all():  # masked logits
            terms = np.where(powers == 0, 0, powers * a).sum(1)
        return 2 * np.maximum(terms / total + np.log(others / total), 0)

    return map_batches(of, np.arange(len(own)), max(1, _CACHED // first.shape[1]))  # pyright: ignore[reportArgumentType]


def _shifted(logits: np.ndarray) -> tuple[np.ndarray, ...]:
    logits -= logits.max(1, keepdims=True)
    powers = np.exp(logits)
    return logits, powers, powers.sum(1)


def are_probabilities(outputs: np.ndarray) -> bool:
    return bool((outputs >= 0).all() and np.allclose(outputs.sum(1), 1, atol=1e-2))


def probabilities(outputs: np.ndarray) -> np.ndarray:
    """Outputs over classes, from logits unless they are probabilities already."""
    if are_probabilities(outputs):
        return outputs
    powers = np.exp(outputs - outputs.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def hellinger(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The Fisher metric, for distributions that are near.

    Unlike a KL divergence it is bounded, so to make a model unsure is little gain on a sure answer.
    """
    return 4 * np.sum((np.sqrt(first) - np.sqrt(second)) ** 2, 1)
