"""The choices that define a report."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear, Polynomial
from rjax.kernels.labels import Delta, Hamming
from rjax.kernels.radial import RBF, Matern
from rjax.kernels.wrappers import Standardized
from rjax.routing.options import Method, NoRidge, Options, checked_options
from rjax.solvers.interface import Relative

KERNELS: dict[str, BaseKernel] = {
    kernel.stored_as or "": kernel
    for kernel in (RBF(), Linear(), Matern(1.5), Polynomial(2), Delta(), Hamming())
}


def named_options(
    kernels: Sequence[str] = ("rbf",) * 3,
    standardize: bool = False,
    ridge: float | Relative | None = None,
    method: Method | None = None,
    seed: int = 0,
) -> Options:
    """Options as the command takes them. The seed is that of `jax.random.key(seed)`."""
    chosen = [KERNELS[name] for name in kernels]
    chosen = [Standardized(k) if standardize and not k.compares_labels else k for k in chosen]
    return checked_options(chosen, ridge, method, None).but(seed=np.array([0, seed], np.uint32))


@dataclasses.dataclass(frozen=True)
class Settings:
    """The names of arrays, and what to do with them."""

    x: str
    h: tuple[str, ...]
    y: str
    options: Options = dataclasses.field(default_factory=named_options)
    k: tuple[int, int] = (8, 8)
    labels: str | None = None
    mask: str | None = None
    groups: str | None = None
    shifts: bool = False
    covariates: tuple[str, ...] = ()
    resamples: int | None = None
    scales: tuple[float, ...] = ()
    ridges: tuple[float | Relative, ...] = ()

    @property
    def has_grid(self) -> bool:
        return bool(self.scales or self.ridges)

    @property
    def ridge(self) -> Any:
        return 0.0 if isinstance(ridge := self.options.ridges["h"], NoRidge) else ridge

    def grid(self) -> tuple[list[float], list[float | Relative | None]]:
        """The scales and ridges asked for, with scale 1 and the plain ridge among them."""
        return sorted({1.0, *self.scales}), list(dict.fromkeys([self.ridge, *self.ridges]))

    def describe_fit(self) -> dict[str, Any]:
        kernels = {
            role: ", ".join(part.stored_as or "" for part in reversed([*kernel.walk()]))
            for role, kernel in self.options.kernels.items()
        }
        return {
            "k": list(self.k),
            "kernels": kernels,
            "standardize": any("standardized" in name for name in kernels.values()),
            "ridge": "Relative(0.1/√N)" if self.ridge is None else repr(self.ridge),
            "method": "auto" if self.options.method is None else repr(self.options.method),
            "seed": int(self.options.seed[1]),
        }

    def array_names(self) -> list[str]:
        """But for the mask and the covariates, whose shapes are freer."""
        names = (self.x, *self.h, self.y, self.labels, self.groups)
        return [name for name in dict.fromkeys(names) if name is not None]
