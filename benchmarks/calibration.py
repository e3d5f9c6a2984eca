"""Do tests keep their level and intervals cover, and does `bypass` find what is there?

python -m benchmarks.calibration [level] [intervals] [bypass] [recodings] [ablation]
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy.signal import lfilter

import rjax
from benchmarks.timing import describe_machine
from rjax import calculus, models, stats
from tests import systems

DATA_SETS, FOR_COVERAGE, FOR_LEVEL = 14, 150, 400
SIGMA, TAU = np.array([0.9, 0.7, 0.45]), np.array([0.8, 0.5])
R = np.array([[0.6, 0.3], [-0.3, 0.4], [0.2, -0.1]])
CHAIN = {"sigma": SIGMA, "tau": TAU, "principal_angles": np.arccos(np.linalg.svd(R)[1]), "R": R}
LINEAR: dict[str, Any] = {"kernel": rjax.Linear(), "ridge": 0, "k": (3, 2)}
_LONG = "100 sequences, by group", "the same, with no groups given", "one series"
RHO, BANDWIDTH, RIDGE = 0.8, 1.0, 0.01

Views = tuple[Any, ...]


def padded_chain(seed: int) -> Views:
    """Twenty more columns of noise in each view, which bias σ upwards."""
    rng = np.random.default_rng((seed, 1))
    views = systems.sampled_chain(SIGMA, R, TAU, 1000, seed)
    return tuple(np.hstack([view, rng.normal(size=(1000, 20))], dtype=np.float32) for view in views)


def dependent_chain(seed: int, length: int) -> Views:
    """2,000 rows of the same population, in AR(0.8) sequences of this length."""
    views = np.hstack(systems.sampled_chain(SIGMA, R, TAU, 2000, seed)).reshape(-1, length, 10)
    for step in range(1, length):
        views[:, step] = 0.8 * views[:, step - 1] + 0.6 * views[:, step]
    return tuple(np.split(views.reshape(2000, 10), [3, 8], axis=1))


def few_groups(seed: int, groups: np.ndarray) -> Views:
    """Rows of the same population, correlated at 0.9 within each group."""
    shared = systems.sampled_chain(SIGMA, R, TAU, int(groups.max()) + 1, (seed, 1))
    own = systems.sampled_chain(SIGMA, R, TAU, len(groups), seed)
    return tuple(0.9**0.5 * a[groups] + 0.1**0.5 * b for a, b in zip(shared, own, strict=True))


def gaussian_pair(seed: int, rows: int) -> Views:
    x, noise = np.random.default_rng(seed).normal(size=(2, rows)).astype(np.float32)
    return x, RHO * x + (1 - RHO**2) ** 0.5 * noise, x


def gaussian_strengths() -> np.ndarray:
    """The population σ of that pair under the RBF kernel and the ridge, by quadrature."""
    grid = np.linspace(-7, 7, 281)
    joint = np.exp(
        -(grid[:, None] ** 2 - 2 * RHO * np.outer(grid, grid) + grid**2) / (2 - 2 * RHO**2)
    )
    joint /= joint.sum()
    values, vectors = np.linalg.eigh(np.exp(-((grid[:, None] - grid) ** 2) / (2 * BANDWIDTH**2)))
    features = vectors * np.sqrt(values.clip(0))
    features -= joint.sum(0) @ features
    covariance = features.T * joint.sum(0) @ features + RIDGE * np.eye(len(grid))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), features.T)
    return np.linalg.svd(whitened @ joint @ whitened.T)[1][:2]


def level() -> None:
    """False alarms on unrelated views of 2,048 rows, with nothing said of how rows depend."""
    rng, rows = np.random.default_rng(0), 2048

    def noise(count: int = rows) -> np.ndarray:
        return rng.normal(size=(2, count, 16)).astype(np.float32)

    def sequences(length: int) -> np.ndarray:
        return noise() + noise(rows // length).repeat(length, 1)

    cases: dict[str, Callable[[], Any]] = {
        "independent rows": noise,
        "64 sequences of 32": lambda: sequences(32),
        "16 sequences of 128": lambda: sequences(128),
        "AR(0.9)": lambda: np.asarray(lfilter([1], [1, -0.9], noise(), axis=1), np.float32),
        "AR(0.99)": lambda: np.asarray(lfilter([1], [1, -0.99], noise(), axis=1), np.float32),
        "every row twice": lambda: noise(rows // 2)[:, rng.permutation(rows) // 2],
    }
    for name, draw in cases.items():
        found = [
            rjax.validate(*draw(), k=1, kernel=rjax.Linear(), permutations=199)
            for _ in range(FOR_LEVEL)
        ]
        alarms = np.mean([each.p_values[0] <= 0.05 + 1e-6 for each in found])
        seen = np.mean([bool(each.serial or each.repeats) for each in found])
        print(f"{name}: {alarms:.3f} false alarms, dependence found in {seen:.3f}", flush=True)


def intervals() -> None:
    rbf = {"kernel": rjax.RBF(BANDWIDTH), "ridge": RIDGE, "k": 2}
    pair, groups = {"sigma": gaussian_strengths()}, np.arange(2000) // 20
    even, uneven = np.arange(300) // 10, np.repeat(np.arange(43), [60] * 3 + [3] * 40)
    cases: list[tuple[str, Callable[[int], Views], dict, dict, dict]] = [
        (
            "linear, 500 rows",
            lambda s: systems.sampled_chain(SIGMA, R, TAU, 500, s),
            LINEAR,
            {},
            CHAIN,
        ),
        ("linear, 1,000 rows, 20 noise columns", padded_chain, LINEAR, {}, CHAIN),
        (
            "100 sequences, by group",
            lambda s: dependent_chain(s, 20),
            LINEAR,
            {"groups": groups},
            CHAIN,
        ),
        ("the same, with no groups given", lambda s: dependent_chain(s, 20), LINEAR, {}, CHAIN),
        ("one series", lambda s: dependent_chain(s, 2000), LINEAR, {"shifts": True}, CHAIN),
        ("30 groups", lambda s: few_groups(s, even), LINEAR, {"groups": even}, CHAIN),
        (
            "3 long groups, 40 short",
            lambda s: few_groups(s, uneven),
            LINEAR,
            {"groups": uneven},
            CHAIN,
        ),
        ("RBF, exact, 400 rows", lambda s: gaussian_pair(s, 400), rbf, {}, pair),
        (
            "RBF, Nystrom(32), 5,000 rows",
            lambda s: gaussian_pair(s, 5000),
            rbf | {"method": rjax.Nystrom(32)},
            {},
            pair,
        ),
    ]
    print("The share of data sets whose 90% interval covers the truth")
    for name, draw, options, dependence, truth in cases:
        covered: dict[str, list] = {field: [] for field in truth}
        count = FOR_COVERAGE * (4 if name in _LONG else 1)
        for seed in range(count):
            x, h, y = draw(seed)
            routing = rjax.route(x, h, y, **options)
            found = stats.intervals(routing, x, h, y, key=jax.random.key(seed), **dependence)
            for field, value in truth.items():
                low, high = np.asarray(getattr(found, field))
                covered[field].append((low <= value) & (value <= high))
        shares = {field: np.mean(hits, 0) for field, hits in covered.items()}
        means = ", ".join(f"{field} {share.mean():.3f}" for field, share in shares.items())
        print(f"{name}, of {count}: {means}; each σ {shares['sigma']}", flush=True)


def markov_chains(seed: int, rows: int) -> Iterator[tuple[str, Views]]:
    rng = np.random.default_rng(seed)
    x, first, second = rng.normal(size=(3, rows, 3))
    layer = np.tanh(x @ rng.normal(size=(3, 16)))
    yield "linear, noisy", (x, x + first, x + first + second)
    yield "tanh network, noisy", systems.network(rows, seed=seed)
    yield "tanh network, exact", (x, layer, np.tanh(layer @ rng.normal(size=(16, 2)) / 4))
    yield "H drops an input", systems.skip(0, rows, seed)
    yield "H folds its input", (x, x**2, np.sin(x[:, 0] ** 2) + np.abs(x[:, 1]))
    yield "Y oscillates in H", (x, x + 0.3 * first, np.sin(2 * (x + 0.3 * first)))
    yield "Y is noise", (x, np.tanh(x), second)


def bypass() -> None:
    rows, method = 4000, rjax.Nystrom(256)
    print(f"bypass on {rows:,} rows, {method}")
    chains: dict[str, list[float]] = {}
    for seed in range(-(-DATA_SETS // 7)):
        for name, (x, h, y) in markov_chains(seed, rows):
            chains.setdefault(name, []).append(float(rjax.bypass(x, h, y, method=method).share))
    for name, shares in chains.items():
        print(
            f"{name}, {len(shares)} data sets: mean {np.mean(shares):.4f}, most {max(shares):.4f}"
        )
    for worth in (0.013, 0.103, 0.56):
        found = [
            rjax.bypass(*systems.skip(worth, rows, s), method=method) for s in range(DATA_SETS)
        ]
        shares, errors = np.array([(each.share, each.error) for each in found]).T
        print(
            f"a skip worth {worth}: {shares.mean():.4f} ± {shares.std():.4f}, reported error "
            f"{errors.mean():.4f}, within 0.03 in {np.sum(np.abs(shares - worth) <= 0.03)} of "
            f"{DATA_SETS}, worst {np.abs(shares - worth).max():.4f}",
            flush=True,
        )


def recodings() -> None:
    """Nothing bypasses an invertible H, so each share should be 0."""
    rng = np.random.default_rng(0)
    x, (inner, outer) = rng.normal(size=(1000, 16)), rng.normal(size=(2, 16, 16)) / 4
    hidden = {
        "exp(x)": np.exp(x),
        "xW": x @ inner,
        "exp(xW)": np.exp(x @ inner),
        "tanh(xW)": np.tanh(x @ inner),
        "exp(x)W": np.exp(x) @ inner,
        "x + 0.9 sin x + exp x": x + 0.9 * np.sin(x) + np.exp(x),
        "tanh(xW)V": np.tanh(x @ inner) @ outer,
    }
    for name, h in hidden.items():
        found = rjax.bypass(x, h, x)
        print(f"H = {name}: share {found.share:.3f}, explained {found.explained:.3f}", flush=True)


def ablate_frequencies(seed: int, embedding: int, rate: float, decay: float) -> np.ndarray:
    """For each key frequency, the share of its logit power that each kind of ablation leaves.

    The last column is its share of the logits' variance.
    """
    p = 31
    task = rjax.ModularAddition(p, train_share=0.6, seed=seed)
    run = task.train(
        lambda rngs: models.MLP(2, p, widths=(128,), symbols=p, embedding=embedding, rngs=rngs),
        steps=4000,
        learning_rate=rate,
        weight_decay=decay,
        seeds=[seed],
    )
    hidden, logits = task.capture(run.model, ["hidden.0", "logits"]).values()
    logits = logits - logits.mean(1, keepdims=True)
    cosines = stats.cosine_fit(logits)
    frequencies = cosines.key_frequencies()
    kernels = rjax.Delta(), rjax.Linear(), rjax.Linear()
    routing = rjax.route(task.pairs, hidden, logits, k=(8, 2 * len(frequencies)), kernel=kernels)
    angles = 2 * np.pi * frequencies[:, None] * task.sums / p
    waves = list(np.stack([np.cos(angles), np.sin(angles)], 2))
    purity = calculus.block_mass(routing, task.pairs, logits, waves, waves).decoder

    def power(outputs: jax.Array) -> jax.Array:
        spectrum = jax.numpy.fft.rfft(outputs - outputs.mean(0), axis=1)
        return (abs(spectrum[:, frequencies]) ** 2).mean(0)

    def rest(h: jax.Array) -> jax.Array:
        return models.patch(run.model, task.pairs, replace={"hidden.0": h})

    left = []
    for place, wave in enumerate(waves):
        purest = np.argsort(-purity[:, place])[:2]
        mixed = calculus.feature_profiles(routing, hidden, activations=wave).decoder.T
        first, second = (
            calculus.ablate(routing, hidden, rest, decoder=modes, measure=power)
            for modes in (purest, mixed)
        )
        powers = first.modes, second.modes, first.isotropic.mean(0), first.whitened.mean(0)
        left.append([each[place] / first.intact[place] for each in powers])
    return np.column_stack([left, cosines.shares[frequencies - 1]])


def ablation() -> None:
    kinds = "its two purest modes", "its two mixtures of modes", "isotropic", "whitened"
    for network in ((32, 1e-2, 1.0), (16, 3e-2, 0.5)):
        left = np.vstack([ablate_frequencies(seed, *network) for seed in range(8)])
        print(f"Embedding, rate, decay {network}: the logit power left of {len(left)} frequencies")
        for kind, shares in zip(kinds, left.T[:-1], strict=True):
            print(
                f"  {kind}: {shares.min():.3f} to {shares.max():.3f}, median "
                f"{np.median(shares):.3f}, {np.sum(shares <= 0.1)} at or under 0.1",
                flush=True,
            )
        print(f"  shares of the logits where mixtures miss: {left[left[:, 1] > 0.1, -1].round(3)}")


def main() -> None:
    describe_machine("jax")
    parts = {part.__name__: part for part in (level, intervals, bypass, recodings, ablation)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
