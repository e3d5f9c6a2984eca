"""Every analysis traces, and keeps to the rules of the library. Nothing here is compiled."""

import jax
import jax.numpy as jnp

import rjax
from rjax import calculus, stats
from tests import systems

X, H, Y = systems.network(60)
OPTIONS = {"kernel": (rjax.Linear(), rjax.RBF(2.0), rjax.Linear()), "method": rjax.Fourier(8)}


def analyses(h):
    ranked = OPTIONS | {"k": 2}
    r = rjax.route(X, h, Y, **ranked)
    return [
        calculus.attribution(r),
        calculus.observable_angles(r, r),
        calculus.compose(r, X, h, Y, Y),
        calculus.truncate(r, X, h, Y, keep=1),
        rjax.compare(X, (h, Y), (H, Y), **ranked),
        calculus.compare_algorithms(X, ([h], Y), ([h, H], Y), **OPTIONS),
        calculus.translate(X, h, (H, Y), **ranked),
        calculus.depth(X, [h, H], Y, **ranked),
        rjax.bypass(X, h, Y, **OPTIONS),
        calculus.nonlinear_gain(X, h, Y, **ranked).encoder_error,
        calculus.persistence(X, h, Y, scales=[1, 2], **ranked),
        calculus.top_rows(r, h=h),
        calculus.directions(r, h),
        calculus.pca_baseline(r, h),
        calculus.feature_profiles(r, h, activations=X),
        calculus.block_mass(r, X, Y, [X], [Y]),
        calculus.ablate(r, h, jnp.sin, decoder=0),
        stats.intervals(r, X, h, Y),
        stats.perturbation_bounds(r),
        stats.cross_validate(X, h, Y, kernels=[rjax.Linear()], ridges=[None], k=2).scores,
    ]


def test_under_vmap_float32_stays_and_every_product_has_full_precision(x64):
    lowered = jax.jit(jax.vmap(analyses)).lower(jnp.stack([H, H]))
    outputs = jax.tree.leaves_with_path(lowered.out_info)
    assert [jax.tree_util.keystr(path) for path, out in outputs if out.dtype == "float64"] == []
    products = [line for line in lowered.as_text().splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 100
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
