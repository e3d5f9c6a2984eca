"""What every kernel provides, and the sum of two.

A new kernel is one class that defines `gram`. All else is optional, and what it does not say about
itself is either computed from `gram` or refused: its scale, its random features and its storage.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rjax.inputs.arguments import Valid, all_of
from rjax.inputs.views import Expected
from rjax.numerics import random
from rjax.numerics.backend import xp
from rjax.numerics.batches import map_batches
from rjax.numerics.pytree import pytree

if TYPE_CHECKING:
    from rjax.kernels.sample import Sample

MOST_LANDMARKS = 1024  # by default
DIAGONAL_ROWS = 32  # a diagonal is read from Gram matrices of this size
# Answers that hold for one `gram` only.
_SHORTCUTS = (
    *("ignores_offsets", "diagonal", "gram_by_scale", "feature_count", "features"),
    *("fourier_count", "with_fourier_features", "in_bandwidths", "default_landmarks"),
)


class BaseKernel(abc.ABC):
    """A kernel is an immutable pytree. `fit` returns one that has nothing left to learn.

    These methods serve the solvers, and are not public: `rjax.fit_kernel` and `rjax.gram` are.

    Attributes:
        stored_as: The kernel's name in saved files, which also hold its fields by name. A class
            that does not set it cannot be saved.
        length_field: The field that holds a length which may be fitted to the rows, if any.
    """

    stored_as: ClassVar[str | None] = None
    length_field: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        """A subclass that changes its parent's values loses the parent's shortcuts to them."""
        own, parent = vars(cls), cast(BaseKernel, super(cls, cls))
        cls.stored_as = own.get("stored_as")
        if "gram" in own and not getattr(parent.gram, "__isabstractmethod__", False):
            for name in set(_SHORTCUTS) - own.keys():
                setattr(cls, name, vars(BaseKernel)[name])

    @abc.abstractmethod
    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        """k(aᵢ, bⱼ). If `reduced`, terms that centring removes may be left out to save digits."""

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        """The diagonal of the reduced Gram matrix."""

        def of(part: Array) -> Array:
            return xp.diag(self.gram(part, part, dtype, reduced=True))

        return map_batches(of, rows, DIAGONAL_ROWS)

    @property
    def compares_labels(self) -> bool:
        """Whether rows are tested for equality, and so must reach the kernel unrounded."""
        return any(part.compares_labels for part in self.parts().values())

    @property
    def label_classes(self) -> int | None:
        """The number that every label must be below, if there is one."""
        return min(filter(None, (p.label_classes for p in self.parts().values())), default=None)

    @property
    def ignores_offsets(self) -> bool:
        """Whether moving all rows by one vector leaves the centred Gram matrix as it is."""
        return False

    def expected(self) -> Expected:
        labels, classes = self.compares_labels, self.label_classes
        return Expected(labels=labels, classes=classes, shiftable=self.ignores_offsets)

    def check(self, name: str) -> Valid:
        """Check the parameters of the kernel on the view `name`."""
        return all_of(part.check(name) for part in self.parts().values())

    def fit(self, sample: "Sample") -> "BaseKernel":
        return self

    def fit_span(self, sample: "Sample") -> "BaseKernel":
        """`fit` for a ridge of 0, where any features with the same span give the same result."""
        return self.fit(sample)

    @property
    def learns_scale(self) -> bool:
        """Whether `fit` takes a bandwidth, a length or a rescaling from the rows."""
        unset = self.length_field is not None and getattr(self, self.length_field) is None
        return unset or any(part.learns_scale for part in self.parts().values())

    def fitted_bandwidth(self) -> ArrayLike | None:
        found = (part.fitted_bandwidth() for part in self.parts().values())
        return next((each for each in found if each is not None), None)

    @property
    def has_bandwidth(self) -> bool:
        if not self.parts():
            raise ValueError(f"kernel: {type(self).__name__} does not say if it has a bandwidth")
        return max(part.has_bandwidth for part in self.parts().values())

    def widened(self, factor: ArrayLike) -> Self:
        """The kernel with every bandwidth multiplied by `factor`."""
        if not self.parts() and self.has_bandwidth:
            raise ValueError(f"kernel: {type(self).__name__} does not say how its bandwidth scales")
        return self.with_parts(lambda part: part.widened(factor))

    def gram_by_scale(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array
    ) -> Callable[[Array], Array]:
        """From a scale, `narrowest` or more, to the reduced Gram matrix of the widened kernel."""
        return lambda scale: self.widened(scale).gram(a, b, dtype, reduced=True)

    def feature_count(self, width: int) -> int | None:
        """The number of explicit features for rows of this width; None if there is no end."""
        return None

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        raise NotImplementedError(f"{self!r} has no finite features")

    def fourier_count(self, width: int, size: int) -> int | None:
        """The number of features of `with_fourier_features`; None if the kernel has none."""
        return self.feature_count(width)

    def with_fourier_features(
        self, seed: Array, width: int, size: int, dtype: np.dtype
    ) -> "BaseKernel":
        """A kernel with finite features that approximates this fitted one."""
        return self

    def default_landmarks(self, width: int) -> int:
        return MOST_LANDMARKS

    def in_bandwidths(self, a: Array, b: Array, dtype: np.dtype) -> Array | None:
        """Squared distances, if the kernel falls with them, so that landmarks can be averaged."""
        return None

    def parts(self) -> dict[str, "BaseKernel"]:
        """The kernels that this one is built from, by field."""
        return {name: part for name, part in vars(self).items() if isinstance(part, BaseKernel)}

    def with_parts(self, change: Callable[["BaseKernel"], "BaseKernel"]) -> Self:
        changed = {name: change(part) for name, part in self.parts().items()}
        return self.but(**changed) if changed else self

    def walk(self) -> Iterator["BaseKernel"]:
        """This kernel, and all that it is built from."""
        yield self
        for part in self.parts().values():
            yield from part.walk()

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # pyright: ignore[reportArgumentType]

    def __add__(self, other: "BaseKernel") -> "Sum":
        return Sum(self, other) if isinstance(other, BaseKernel) else NotImplemented


@pytree
class Sum(BaseKernel):
    """k₁ + k₂, written `a + b`."""

    stored_as = "sum"
    first: BaseKernel
    second: BaseKernel

    def __repr__(self) -> str:
        return f"{self.first!r} + {self.second!r}"

    @property
    def ignores_offsets(self) -> bool:
        return self.first.ignores_offsets and self.second.ignores_offsets

    def fit(self, sample: "Sample") -> "Sum":
        return self.with_parts(lambda part: part.fit(sample))

    def fit_span(self, sample: "Sample") -> "Sum":
        return self.with_parts(lambda part: part.fit_span(sample))

    def gram(self, a: Array, b: Array, dtype: np.dtype, *, reduced: bool) -> Array:
        first = self.first.gram(a, b, dtype, reduced=reduced)
        return first + self.second.gram(a, b, dtype, reduced=reduced)

    def gram_by_scale(
        self, a: Array, b: Array, dtype: np.dtype, narrowest: Array
    ) -> Callable[[Array], Array]:
        first, second = (k.gram_by_scale(a, b, dtype, narrowest) for k in (self.first, self.second))
        return lambda scale: first(scale) + second(scale)

    def diagonal(self, rows: Array, dtype: np.dtype) -> Array:
        return self.first.diagonal(rows, dtype) + self.second.diagonal(rows, dtype)

    def feature_count(self, width: int) -> int | None:
        return add_counts(self.first.feature_count(width), self.second.feature_count(width))

    def features(self, rows: Array, dtype: np.dtype) -> Array:
        return xp.hstack([self.first.features(rows, dtype), self.second.features(rows, dtype)])

    def fourier_count(self, width: int, size: int) -> int | None:
        return add_counts(
            self.first.fourier_count(width, size), self.second.fourier_count(width, size)
        )

    def with_fourier_features(self, seed: Array, width: int, size: int, dtype: np.dtype) -> "Sum":
        first_seed, second_seed = random.split(seed)
        return Sum(
            self.first.with_fourier_features(first_seed, width, size, dtype),
            self.second.with_fourier_features(second_seed, width, size, dtype),
        )


def add_counts(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second
