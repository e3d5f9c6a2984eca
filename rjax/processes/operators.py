"""The algebra that every process shares: value(w) = η M^{w₁} … M^{wₙ} φ."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.inputs.arguments import namespace, require_concrete
from rjax.numerics.linalg import epsilon, host_matmul
from rjax.numerics.pytree import pytree, static

# Concrete parameters are kept in NumPy, so that exact analyses have float64 to work with.
Values = Any


class Sources:
    """The one predecessor of each state under each symbol, as static data of a pytree."""

    def __init__(self, table: np.ndarray) -> None:
        self.table = table.astype(np.int32)
        self._identity = (table.shape, self.table.tobytes())

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sources) and self._identity == other._identity


@pytree
class Operators:
    """One matrix for each symbol, as `entries[symbol, from, to]`.

    With `sources`, each column has a single entry, and the axis `from` has length 1.
    """

    entries: Values
    sources: Sources | None = static(default=None)

    @property
    def symbols(self) -> int:
        return self._shape[0]

    @property
    def dimension(self) -> int:
        return self._shape[2]

    @property
    def _shape(self) -> tuple[int, int, int]:
        if self.entries.ndim != 3:
            raise ValueError("this is a batch of processes; vmap over it, or pick one by tree.map")
        return self.entries.shape

    def describe(self) -> str:
        *batch, symbols, _, dimension = self.entries.shape
        return f"symbols={symbols}, dimension={dimension}" + (f", batch={batch}" if batch else "")

    def matrices(self) -> Values:
        if self.sources is None:
            return self.entries
        states = namespace(self.entries).arange(self.entries.shape[-1])
        return self.entries * (self.sources.table[:, None] == states[:, None])

    def total(self) -> Values:
        """Σₓ Mˣ: one step whose symbol is not seen."""
        return self.matrices().sum(-3)

    def closed(self, final: Values) -> Values:
        """Mˣ φ for each symbol, (V, d)."""
        return (self.matrices() * final).sum(-1)

    def incoming(self, vector: Array, symbol: Array) -> Array:
        """The components of `vector` that meet `entries[symbol]`, in a shape that broadcasts."""
        if self.sources is None:
            return vector[:, None]
        return vector[jnp.asarray(self.sources.table)[symbol]][None]

    def apply(self, vector: Array, symbol: Array) -> Array:
        """Return `vector` Mˣ, as a product and a sum so that `vmap` never copies the matrices."""
        return (self.incoming(vector, symbol) * self.entries[symbol]).sum(0)

    def forward(self, start: Values, length: int) -> Values:
        """η Mʷ for every word, (V^length, d), in dictionary order."""
        side_by_side = self.matrices().transpose(1, 0, 2).reshape(self.dimension, -1)
        vectors = start[None]
        for _ in range(length):
            vectors = host_matmul(vectors, side_by_side).reshape(-1, self.dimension)
        return vectors

    def backward(self, final: Values, length: int) -> Values:
        """Mʷ φ for every word, (d, V^length), in dictionary order."""
        stacked = self.matrices().transpose(1, 0, 2).reshape(-1, self.dimension)
        vectors = final[:, None]
        for _ in range(length):
            vectors = host_matmul(stacked, vectors).reshape(self.dimension, -1)
        return vectors

    def values(self, start: Values, final: Values, length: int) -> Values:
        """η Mʷ φ for every word, with an axis for each position."""
        halves = self.forward(start, length - length // 2), self.backward(final, length // 2)
        return host_matmul(*halves).reshape((self.symbols,) * length)

    def on_host(self, caller: str) -> tuple[np.ndarray, float]:
        """The matrices in float64, and how far two vectors may differ by rounding alone."""
        require_concrete(caller, self)
        concrete = Operators(np.asarray(self.entries).reshape(self._shape), self.sources)
        return concrete.matrices().astype(np.float64), epsilon(self.entries.dtype) ** (2 / 3)


def invariant_span(matrices: np.ndarray, seeds: np.ndarray, tolerance: float) -> np.ndarray:
    """Orthonormal columns that span Mʷ s, for every word w and every column s of `seeds`."""
    basis, images = seeds[:, :0], seeds
    while images.size and basis.shape[1] < len(basis):
        scale = np.abs(images).max()
        vectors, values, _ = np.linalg.svd(images - basis @ (basis.T @ images), full_matrices=False)
        newest = vectors[:, values > tolerance * scale]
        basis = np.linalg.qr(np.hstack([basis, newest]))[0]
        images = np.hstack(list(matrices @ newest))
    return basis
