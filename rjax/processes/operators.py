"""The algebra that every process shares: value(w) = η M^{w₁} … M^{wₙ} φ."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from rjax.numerics.arguments import namespace
from rjax.numerics.linalg import host_matmul
from rjax.numerics.pytree import pytree, static

# Concrete parameters are kept in NumPy, so that exact analyses have float64 to work with.
Values = Any


class Sources:
    """For each symbol and state, the one state that leads there. It is structure, not a leaf."""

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
        return self.entries.shape[-3]

    @property
    def dimension(self) -> int:
        return self.entries.shape[-1]

    def matrices(self) -> Values:
        if self.sources is None:
            return self.entries
        xp = namespace(self.entries)
        return self.entries * (self.sources.table[:, None] == xp.arange(self.dimension)[:, None])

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
        """`vector` Mˣ. As a product and a sum, so that `vmap` never copies out the matrices."""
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
