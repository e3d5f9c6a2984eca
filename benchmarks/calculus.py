"""What the costlier analyses take, beside one `route`: python -m benchmarks.calculus"""

from collections.abc import Callable
from typing import Any

import rjax
from benchmarks.timing import describe_machine, seconds
from rjax import calculus, stats
from tests import systems


def jobs(rows: int, method: rjax.Nystrom | None) -> dict[str, Callable[[], Any]]:
    x, h, y = systems.network(rows, (8, 256, 8))
    other = h[:, :128] ** 3, y[:, ::-1]
    routing = rjax.route(x, h, y, method=method)
    return {
        "route": lambda: rjax.route(x, h, y, method=method),
        "compare": lambda: rjax.compare(x, (h, y), other, method=method),
        "translate": lambda: calculus.translate(x, h, other, method=method),
        "bypass": lambda: rjax.bypass(x, h, y, method=method),
        "intervals": lambda: stats.intervals(routing, x, h, y),
    }


def main() -> None:
    describe_machine("jax")
    for rows, method in ((1000, None), (20_000, rjax.Nystrom(256))):
        for name, job in jobs(rows, method).items():
            first, later = seconds(job), seconds(job)
            print(
                f"{rows:,} rows, {method}: {name} {later:.2f} s, first call {first:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
