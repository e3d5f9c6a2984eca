"""What every benchmark needs."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

Job = Callable[[], Any]


class Timing(NamedTuple):
    first: float
    later: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.later)

    def __str__(self) -> str:
        spread = f"{min(self.later):.3f} to {max(self.later):.3f}"
        return f"{self.median:7.3f} s ({spread}), first call {self.first:.1f} s"


def seconds(job: Job) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def after_a_pause(job: Job) -> float:
    """BLAS's threads spin for a while after the job before, and would take a core from this one."""
    time.sleep(0.5)
    return seconds(job)


def race(title: str, jobs: Mapping[str, Job], rounds: int = 5) -> dict[str, Timing]:
    """Time the jobs and print them. Taking turns spreads the machine's slow spells over all."""
    first = {name: seconds(job) for name, job in jobs.items()}
    turns = [{name: after_a_pause(job) for name, job in jobs.items()} for _ in range(rounds)]
    timings = {name: Timing(first[name], [turn[name] for turn in turns]) for name in jobs}
    print(f"\n{title}", *(f"  {name:34}{each}" for name, each in timings.items()), sep="\n")
    return timings


def matmul_rate(size: int) -> float:
    """Operations a second in a square float32 product at full precision, at best of ten."""
    square = jax.random.normal(jax.random.key(0), (size, size), jnp.float32)
    multiply = jax.jit(lambda a: jnp.matmul(a, a, precision="highest"))
    return 2 * size**3 / min(seconds(lambda: multiply(square)) for _ in range(10))


def product_operations(jaxpr: Jaxpr) -> int:
    """In the matrix products of a program, leaving out loops whose length depends on the data."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            left, result = (v.aval.shape for v in (equation.invars[0], equation.outvars[0]))  # pyright: ignore[reportAttributeAccessIssue]
            (summed, _), _ = equation.params["dimension_numbers"]
            total += 2 * math.prod(result) * math.prod(left[axis] for axis in summed)
        elif equation.primitive.name != "while":
            inner = sum(map(product_operations, jaxprs_in_params(equation.params)))
            total += equation.params.get("length", 1) * inner
    return total


def describe_machine(*packages: str) -> None:
    print(", ".join(f"{name} {version(name)}" for name in packages))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {platform.machine()}")
