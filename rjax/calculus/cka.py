"""Centred kernel alignment, from the unbiased HSIC of Song et al. (2012), with weights.

The plain estimate counts each row's product with itself, which in wide views is nearly all of it.
"""

import functools
from collections.abc import Sequence

import numpy as np
from jax import Array

from rjax.kernels.base import BaseKernel
from rjax.numerics import linalg, random
from rjax.numerics.backend import compiled, xp
from rjax.numerics.batches import map_batches
from rjax.numerics.derivatives import nan_unless
from rjax.numerics.devices import (
    Tensor,
    as_floats,
    beside,
    in_float64,
    library_of,
    product,
    to_host,
)
from rjax.numerics.grids import map_grid
from rjax.numerics.linalg import matmul

_ALL_PAIRS_ROWS = 16_384  # more are dealt into blocks, and pairs are taken within each
_BLOCK_ROWS = 4096
_GRAM_ELEMENTS = 2**21
_ANCHORS = 256
_PRODUCTS = (0, 1), (0, 0), (1, 1)


@compiled()
def debiased_cka(kernels: list[BaseKernel], views: list[Array], shares: Array) -> Array:
    """Of two views under their fitted kernels. It is 0 if either is constant."""
    rows, counts = (
        len(shares),
        [k.feature_count(v.shape[1]) for k, v in zip(kernels, views, strict=True)],
    )
    if all(count is not None and count < rows for count in counts):
        features = [k.features(v, shares.dtype) for k, v in zip(kernels, views, strict=True)]
        moments = _unbiased(_sums_of_features(features, shares), shares)
    elif rows <= _ALL_PAIRS_ROWS:
        moments = _unbiased(
            _sums_of_grams(kernels, views, shares, _units(kernels, views, shares)), shares
        )
    else:
        count, units = -(-rows // _BLOCK_ROWS), _units(kernels, views, shares)
        order = random.permutation(np.zeros(2, np.uint32), rows)
        blocks = order[: rows - rows % count].reshape(count, -1)

        def of_block(block: Array) -> Array:
            own = shares[blocks[block]]
            total, parts = own.sum(), [view[blocks[block]] for view in views]
            own = own * linalg.safe_reciprocal(total)
            return total**2 * _unbiased(_sums_of_grams(kernels, parts, own, units), own)

        moments = map_grid(of_block, (count,), 1).sum(0)
    own = linalg.safe_sqrt(moments[1]) * linalg.safe_sqrt(moments[2])
    cka = xp.clip(moments[0] * linalg.safe_reciprocal(own), -1, 1)
    return nan_unless(xp.isfinite(moments.sum() + shares.sum()), cka)


def cka_map(first: Sequence[Tensor], second: Sequence[Tensor]) -> np.ndarray:
    """The linear `debiased_cka` of each of some views with each of others, on few rows.

    Only the map leaves their device.
    """

    def unit_gram(view: Tensor) -> Tensor:
        library, view = library_of(view), in_float64(view)
        centered, rows = view - library.mean(view, axis=0), max(len(view), 3)
        others = beside(1 - np.eye(len(view)), view)
        gram = product(centered, centered.T) * others
        means = library.sum(gram, axis=0) / (rows - 2)
        # U-centring (Székely and Rizzo)
        gram = (gram + library.sum(means) / (rows - 1) - means - means[:, None]) * others
        norm = library.linalg.vector_norm(gram)
        return beside((gram / library.where(norm > 0, norm, 1)).reshape(-1), as_floats(first[0]))

    library = library_of(first[0])
    ours = library.stack(list(map(unit_gram, first)))
    theirs = ours if second is first else library.stack(list(map(unit_gram, second)))
    return np.clip(to_host(product(ours, theirs.T)), -1, 1)


def _unbiased(sums: Array, p: Array) -> Array:
    """HSIC for each of `_PRODUCTS`, as a weighted mean over all fours of distinct rows.

    `sums` has for row i, over all other rows j: Σ pⱼKᵢⱼ for each view, and Σ pⱼKᵢⱼLᵢⱼ for each
    product; then the same with pⱼ².
    """
    (k1, m1), (k2, m2) = ((half[:, :2], half[:, 2:]) for half in xp.split(sums, 2, 1))

    def products(first: Array, second: Array) -> Array:
        return xp.stack([first[..., a] * second[..., b] for a, b in _PRODUCTS], -1)

    s2, s3, s4 = (xp.sum(p**power) for power in (2, 3, 4))
    crossed, totals = products(k1, k1) - m2, matmul(p, k1)
    pairs = matmul((1 - s2) * p - 4 * p**2 + 4 * p**3, m1) + 2 * matmul(p**2, m2)
    threes = (
        matmul(p - p**2, crossed)
        - matmul(p, products(k1, k2) + products(k2, k1))
        + 2 * matmul(p**3, m1)
    )
    fours = products(totals, totals) - matmul(p**2, 4 * crossed + 2 * m2)
    count = 1 - 6 * s2 + 8 * s3 + 3 * s2**2 - 6 * s4
    return (pairs - 2 * threes + fours) * (count > 1e-4) / xp.maximum(count, 1e-4)


def _sums_of_features(features: list[Array], p: Array) -> Array:
    features = [each - each[xp.argmax(p)] for each in features]
    features = [each - matmul(p, each) for each in features]
    features = [each / linalg.unit_of(xp.abs(each * (p[:, None] > 0)).max()) for each in features]
    own = [linalg.squared_norms(each) for each in features]
    columns = []
    for weights in (p, p**2):
        columns += [
            matmul(f, matmul(weights, f)) - weights * n for f, n in zip(features, own, strict=True)
        ]
        for a, b in _PRODUCTS:
            through = matmul(features[a], matmul(features[a].T * weights, features[b]))
            columns.append(xp.sum(through * features[b], 1) - weights * own[a] * own[b])
    return xp.stack(columns, 1)


def _units(kernels: list[BaseKernel], views: list[Array], p: Array) -> list[tuple[Array, Array]]:
    """For each view, a few rows to centre on, and a unit in which squares stay in range."""
    chosen = xp.argsort(-p, stable=True)[:_ANCHORS] if len(p) > _ANCHORS else xp.arange(len(p))
    grams = (
        k.gram(v[chosen], v[chosen], p.dtype, reduced=True)
        for k, v in zip(kernels, views, strict=True)
    )
    return [(v[chosen], linalg.unit_of(xp.abs(g).max())) for v, g in zip(views, grams, strict=True)]


def _sums_of_grams(
    kernels: list[BaseKernel], views: list[Array], p: Array, units: list[tuple[Array, Array]]
) -> Array:
    def gram(place: int, a: Array, b: Array) -> Array:
        return kernels[place].gram(a, b, p.dtype, reduced=True) / units[place][1]

    # Adding f(i) + f(j) to a Gram matrix leaves the estimate as it is, and this f saves digits.
    levels = []
    for place, (anchors, _) in enumerate(units):
        to_anchors = map_batches(
            functools.partial(lambda n, a, rows: gram(n, rows, a).mean(1), place, anchors),
            views[place],
        )
        levels.append(to_anchors - gram(place, anchors, anchors).mean() / 2)

    def of_rows(index: Array) -> Array:
        is_other = index[:, None] != xp.arange(len(p))
        grams = [
            xp.where(is_other, gram(n, view[index], view) - level - level[index, None], 0)
            for n, (view, level) in enumerate(zip(views, levels, strict=True))
        ]
        terms = [*grams, *(grams[a] * grams[b] for a, b in _PRODUCTS)]
        sums = xp.stack([matmul(term, xp.stack([p, p**2], 1)) for term in terms], -1)
        return sums.reshape(len(index), -1)

    return map_batches(of_rows, xp.arange(len(p)), max(8, _GRAM_ELEMENTS // len(p)))
