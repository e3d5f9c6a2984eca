"""The `method` option: exact, or an approximation of a stated size."""

from collections.abc import Sequence

from rjax.numerics.checks import require_count
from rjax.numerics.pytree import pytree, static


@pytree
class Exact:
    """No approximation. Takes O(N³) time and O(N²) memory, unless every kernel is finite."""


@pytree
class _Approximation:
    m: int | Sequence[int] = static()

    def __post_init__(self) -> None:
        name = f"method: the m of {type(self).__name__}"
        if isinstance(self.m, tuple | list):
            size = tuple(require_count(name, m, minimum=2) for m in self.m)
        else:
            size = require_count(name, self.m, minimum=2)
        object.__setattr__(self, "m", size)


@pytree
class Nystrom(_Approximation):
    """Features on `m` landmark rows, in O(N m²) time. `m` is one number, or one for each view."""


@pytree
class Fourier(_Approximation):
    """`m` random Fourier features, for `RBF` and `Matern`. One number, or one for each view."""


Method = Exact | Nystrom | Fourier
