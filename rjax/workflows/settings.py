"""The choices that define a report."""

import dataclasses
from typing import Any

from rjax.kernels.base import BaseKernel
from rjax.kernels.dot import Linear, Polynomial
from rjax.kernels.labels import Delta, Hamming
from rjax.kernels.radial import RBF, Matern
from rjax.kernels.rescaled import Standardized
from rjax.routing.methods import Method
from rjax.routing.problem import NoRidge, checked_ridge
from rjax.solvers.ridge import Relative

KERNELS: dict[str, BaseKernel] = {
    "rbf": RBF(),
    "linear": Linear(),
    "matern": Matern(1.5),
    "polynomial": Polynomial(2),
    "delta": Delta(),
    "hamming": Hamming(),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Names of arrays, and options of `validate`. `kernel` names one kernel for each view."""

    x: str
    h: tuple[str, ...]
    y: str
    labels: str | None = None
    groups: str | None = None
    shifts: bool = False
    k: tuple[int, int] = (8, 8)
    kernel: tuple[str, ...] = ("rbf", "rbf", "rbf")
    standardize: bool = False
    ridge: float | Relative | None = None
    method: Method | None = None
    seed: int = 0
    covariates: tuple[str, ...] = ()
    resamples: int | None = None
    scales: tuple[float, ...] = ()
    ridges: tuple[float | Relative, ...] = ()

    @property
    def has_grid(self) -> bool:
        return bool(self.scales or self.ridges)

    def grid(self) -> tuple[list[float], list[float | Relative | None]]:
        """The scales and ridges asked for, with scale 1 and the plain ridge among them."""
        return sorted({1.0, *self.scales}), list(dict.fromkeys([self.ridge, *self.ridges]))

    @property
    def unregularized(self) -> bool:
        return isinstance(checked_ridge("each view", self.ridge)[0], NoRidge)

    def kernels(self) -> list[BaseKernel]:
        chosen = [KERNELS[name] for name in self.kernel]
        return [
            Standardized(k) if self.standardize and not k.compares_labels else k for k in chosen
        ]

    def describe_fit(self) -> dict[str, Any]:
        kernels = [
            f"{name}, standardized" if self.standardize and not kernel.compares_labels else name
            for name, kernel in zip(self.kernel, self.kernels(), strict=True)
        ]
        return {
            "k": list(self.k),
            "kernels": dict(zip("xhy", kernels, strict=True)),
            "standardize": self.standardize,
            "ridge": "Relative(0.1/√N)" if self.ridge is None else repr(self.ridge),
            "method": "auto" if self.method is None else repr(self.method),
            "seed": self.seed,
        }

    def array_names(self) -> list[str]:
        """But for the covariates, whose shapes are freer."""
        names = (self.x, *self.h, self.y, self.labels, self.groups)
        return [name for name in dict.fromkeys(names) if name is not None]
