"""Section 5.3: the error in σ and R against the number of rows and the spectral gap.

A linear chain has σ = 0.6 + gap/2, 0.6 − gap/2 and 0.1, so its second mode is near the one above
and far from the one below. A Gaussian pair under an RBF kernel is checked against quadrature.

‖E‖ is the estimate of rjax.stats.perturbation_bounds.
"""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from matplotlib.figure import Figure

import rjax
from analysis.claims import Claim, claim, spread
from analysis.drawing import band, panels
from analysis.study import Progress, Results, Study, stacked
from analysis.systems import planted_chain

R, TAU = np.array([[0.7, 0.1], [-0.2, 0.6], [0.3, 0.2]]), np.array([0.9, 0.5])
_CORRELATION, _NODES = 0.8, 24
_RBF: dict[str, Any] = {"kernel": rjax.RBF(1.0), "ridge": 1e-2, "k": 2}
_RESOLVED = 8  # from this N · gap² on, the two close modes are told apart


@dataclasses.dataclass(frozen=True)
class Config:
    sizes: tuple[int, ...] = (256, 1024, 4096, 16384, 65536)
    gaps: tuple[float, ...] = (0.0125, 0.025, 0.05, 0.1, 0.2)
    repeats: int = 40
    landmarks: int = 32
    seeds: tuple[int, ...] = (0, 1, 2)


QUICK = Config(sizes=(512, 2048, 8192), gaps=(0.1, 0.2), repeats=20, landmarks=16, seeds=(0,))


def measure(config: Config, _: Path, progress: Progress) -> Results:
    resolved = np.outer(np.square(config.gaps), config.sizes) >= _RESOLVED
    if min(resolved.any(0).sum(), resolved.any(1).sum()) < 2:
        raise ValueError(f"the exponents need two sizes and two gaps with N · gap² ≥ {_RESOLVED}")
    # A weight of 0 removes a row, so one program serves every size.
    most = max(config.sizes)
    masks = [np.float32(np.arange(most) < size) for size in config.sizes]
    nodes, chances = np.polynomial.hermite_e.hermegauss(_NODES)
    grid = np.array(list(itertools.product(nodes, repeat=2)))
    truth = rjax.cca(*_pair(grid), weights=np.outer(chances, chances).ravel(), **_RBF).correlations
    method = rjax.Nystrom(config.landmarks)

    def one_draw(rng: np.random.Generator) -> Results:
        noise = rng.standard_normal((most, 10))
        sigmas = [np.array([0.6 + gap / 2, 0.6 - gap / 2, 0.1]) for gap in config.gaps]
        chains = [(sigma, planted_chain(sigma, R, TAU, noise)) for sigma in sigmas]
        errors = stacked(stacked(_errors(s, *views, m) for m in masks) for s, views in chains)
        fits = (rjax.cca(*_pair(noise), weights=m, method=method, **_RBF) for m in masks)
        return errors | {"rbf": [np.mean((fit.correlations - truth) ** 2) for fit in fits]}

    def one_seed(seed: int) -> Results:
        progress(f"Seed {seed}")
        rng = np.random.default_rng(seed)
        draws = stacked(one_draw(rng) for _ in range(config.repeats))
        return {name: np.sqrt(squares.mean(0)) for name, squares in draws.items()}

    return {"sizes": config.sizes, "gaps": config.gaps} | stacked(map(one_seed, config.seeds))


def _pair(noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return noise[:, 0], _CORRELATION * noise[:, 0] + np.sqrt(1 - _CORRELATION**2) * noise[:, 1]


@jax.jit
def _errors(sigma: Array, x: Array, h: Array, y: Array, weights: Array) -> Results:
    """Squared: the errors, and the bounds on that of R₂₁."""
    routing = rjax.route(x, h, y, k=R.shape, kernel=rjax.Linear(), ridge=0, weights=weights)
    # The true modes are the columns of X and Y, which sets the signs.
    u, v = routing.scores(x=jnp.eye(4, 3)).u, routing.scores(y=jnp.eye(3, 2)).v
    assert u is not None
    assert v is not None
    signs = jnp.sign(jnp.outer(jnp.diag(u - u[-1]), jnp.diag(v - v[-1])))
    missed = (signs * routing.R - R) ** 2
    bounds = rjax.stats.perturbation_bounds(routing)
    one_sided = bounds.errors[0] / (sigma[1] - sigma[2]) + bounds.errors[1] / (TAU[0] - TAU[1])
    return {
        "sigma": jnp.mean((routing.sigma - sigma)[:2] ** 2),
        "R": missed[:2].mean(),
        "cosines": jnp.mean((jnp.cos(routing.principal_angles) - np.linalg.svdvals(R)) ** 2),
        "entry": missed[1, 0],
        "one_sided": one_sided**2,
        "two_sided": bounds.R[1, 0] ** 2,
    }


def _slopes(errors: np.ndarray, *factors: np.ndarray, where: Any = ...) -> np.ndarray:
    """(factors, seeds): the exponents of a power law, fitted for each seed."""
    columns = [np.log(np.broadcast_to(f, errors.shape[1:])[where]).ravel() for f in factors]
    design = np.column_stack([*columns, np.ones_like(columns[0])])
    logs = np.transpose([np.log(each[where]).ravel() for each in errors])
    return np.linalg.lstsq(design, logs)[0][:-1]


def claims(results: Results) -> list[Claim]:
    sizes, gaps = results["sizes"], results["gaps"][:, None]
    (linear,), (rbf,) = (_slopes(results[name], sizes) for name in ("sigma", "rbf"))
    inverse_gaps = 1 / gaps + 1 / (TAU[0] - TAU[1])
    by_size, by_gap = _slopes(results["R"], sizes, inverse_gaps, where=sizes * gaps**2 >= _RESOLVED)
    widest = (results["entry"] / results["one_sided"])[:, gaps.argmax()].max(1)
    one, two = ((results["entry"] / results[n]).max((1, 2)) for n in ("one_sided", "two_sided"))
    return [
        claim(
            "Prop. 5.6: the error, seen in σ, falls as N^−½",
            "exponent −0.5",
            f"linear {spread(linear)}, RBF {spread(rbf)}",
            (np.abs(linear + 0.5) < 0.1) & (np.abs(rbf + 0.5) < 0.1),
        ),
        claim(
            "Cor. 5.8: the error in R goes as N^−½ (1/gap of σ + 1/gap of τ)",
            "exponents −0.5 and 1",
            f"{spread(by_size)} and {spread(by_gap)}, once N · gap² ≥ {_RESOLVED}",
            (np.abs(by_size + 0.5) < 0.1) & (np.abs(by_gap - 1) < 0.2),
        ),
        claim(
            "Cor. 5.8: the gap that counts is the one below a mode",
            "error ≲ bound",
            f"as the gap above closes, the error grows from {spread(widest)} to {spread(one, 1)} "
            f"times that bound; it stays within {spread(two)} of the two-sided one",
            one <= 1,
        ),
    ]


def draw(figure: Figure, results: Results) -> None:
    strengths, entries, bound = panels(figure, 1, 3)
    sizes, gaps = results["sizes"], results["gaps"]
    band(strengths, sizes, results["sigma"].mean(1), "σ, linear")
    band(strengths, sizes, results["rbf"], "σ, RBF")
    band(strengths, sizes, results["cosines"].mean(1), "singular values of R")
    strengths.plot(sizes, sizes**-0.5, "k:", label="N^−½")
    strengths.set(title="Error against the rows", xlabel="N", ylabel="root mean square error")
    for place, gap in enumerate(gaps):
        band(entries, sizes * gap**2, results["R"][:, place], f"gap {gap}")
        band(bound, sizes, (results["entry"] / results["one_sided"])[:, place], f"gap {gap}")
    reach = np.array([1, sizes.max() * gaps.max() ** 2])
    entries.plot(reach, 0.5 * reach**-0.5, "k:", label="the predicted rate")
    entries.set(title="Error in the entries of R", xlabel="N · gap²")
    bound.axhline(1, color="k", linestyle=":")
    bound.set(title="Error in R₂₁, over the bound from the gap below", xlabel="N")
    for axes in (strengths, entries, bound):
        axes.set(xscale="log", yscale="log")
    strengths.legend()
    entries.legend()


STUDY = Study("estimation", __doc__, Config(), QUICK, measure, claims, draw)

if __name__ == "__main__":
    STUDY.app()
