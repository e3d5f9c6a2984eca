"""Padded sequences give what their real rows give, in every entry point."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax import calculus, stats
from tests import systems
from tests.compare import assert_same_routing

RNG = np.random.default_rng(0)
WHOLE = [view.reshape(24, 10, -1) for view in systems.network(240)]
RIGHT = np.arange(10) < RNG.integers(3, 11, (24, 1))
MASKS = {
    "right": RIGHT,
    "left": RIGHT[:, ::-1],
    "both": RIGHT & (np.arange(10) > np.arange(24)[:, None] % 3 - 1),
}
LINEAR = {"k": 2, "kernel": rjax.Linear()}


def padded(fill, real=RIGHT):
    return [np.where(real[..., None], view, np.float32(fill(view))) for view in WHOLE]


def real_rows(real=RIGHT):
    return [view[real] for view in WHOLE]


FILLS = {
    "zeros": lambda view: 0 * view,  # some of which are −0
    "nan": lambda view: np.nan,
    "a constant row": lambda view: 3 + np.arange(view.shape[-1]),
}
GARBAGE = padded(lambda view: np.where(view > 0, np.nan, 1e30 * view))
GROUPS = np.nonzero(RIGHT)[0]


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("side", MASKS)
def test_padding_is_found_without_a_mask_and_counted(fill, side):
    real = MASKS[side]
    found = rjax.validate(*padded(FILLS[fill], real), **LINEAR)
    wanted = rjax.validate(*real_rows(real), groups=np.nonzero(real)[0], **LINEAR)
    assert_array_equal(found.routing.R, wanted.routing.R)
    assert_array_equal(found.p_decoder, wanted.p_decoder)
    assert_array_equal(found.held_out_rows, np.flatnonzero(real)[wanted.held_out_rows])
    assert f"{np.sum(~real)} rows were left out as padding" in found.advice()[0]


def test_flat_rows_with_groups_have_padding_too():
    flat = [view.reshape(240, -1) for view in padded(FILLS["zeros"])]
    found = rjax.validate(*flat, groups=np.arange(240) // 10, **LINEAR)
    assert_array_equal(found.encoder, rjax.validate(*real_rows(), groups=GROUPS, **LINEAR).encoder)


def test_runs_of_real_symbols_and_a_shared_first_token_are_no_padding():
    tokens = RNG.integers(3, size=(24, 10))
    steps = np.arange(10) > RNG.integers(2, 8, (24, 1))
    first = [np.where(np.arange(10)[:, None] == 0, 1, view) for view in WHOLE[:2]]
    for views in (
        [np.eye(3)[tokens]] * 2,
        [np.eye(3)[tokens][..., 1:]] * 2,
        [np.eye(2)[steps * 1]] * 2,
        first,
    ):
        assert rjax.cca(*views, k=1, kernel=rjax.Linear()).provenance.rows == 240


def nested(result):
    return [leaf for leaf in jax.tree.leaves(result) if leaf.dtype.kind == "f"]


def hidden(function, **options):
    return lambda x, h, y, **mask: function(
        rjax.route(*real_rows(), **LINEAR), h, **options, **mask
    )


ENTRY_POINTS = {
    "route": lambda *views, **mask: rjax.route(*views, k=2, **mask).summary,
    "cca": lambda x, h, y, **mask: rjax.cca(x, h, k=2, **mask).correlations,
    "sweep": lambda x, h, y, **mask: rjax.sweep(x, np.stack([h, -h]), y, **LINEAR, **mask).R,
    "stream": lambda x, h, y, **mask: (
        rjax.route_stream([{"x": x, "h": h, "y": y, **mask}], **LINEAR).R
    ),
    "fit_kernel": lambda x, h, y, **mask: rjax.fit_kernel(h, **mask).bandwidth,
    "whiten": lambda x, h, y, **mask: rjax.whiten(h, **mask).effective_dimension,
    "pca": lambda x, h, y, **mask: stats.pca(h, k=2, **mask).variances,
    "compare": lambda x, h, y, **mask: rjax.compare(x, (h, y), (x, -y), **LINEAR, **mask).distance,
    "similarity": lambda x, h, y, **mask: calculus.similarity(x, h, **mask).cka,
    "depth": lambda x, h, y, **mask: calculus.depth(x, [x, h], y, **LINEAR, **mask).rotation,
    "directions": hidden(calculus.directions),
    "pca_baseline": hidden(calculus.pca_baseline),
}
WITH_GROUPS = {
    "validate": lambda *views, **how: rjax.validate(*views, k=2, **how).p_decoder,
    "evaluate": lambda *views, **how: rjax.evaluate(rjax.route(*WHOLE, k=2), *views, **how).decoder,
    "cross_validate": lambda *views, **how: (
        stats.cross_validate(*views, k=1, folds=2, ridges=[None], **how).scores
    ),
    "bypass": lambda *views, **how: rjax.bypass(*views, kernel=rjax.Linear(), **how).share,
    "translate": lambda x, h, y, **how: calculus.translate(x, x, (h, y), **LINEAR, **how).stitched,
    "nonlinear_gain": lambda *views, **how: (
        calculus.nonlinear_gain(*views, k=1, **how).encoder_error
    ),
}


@pytest.mark.parametrize("name", [*ENTRY_POINTS, *WITH_GROUPS])
def test_a_mask_leaves_the_real_rows_whatever_the_padding_holds(name):
    call = ENTRY_POINTS.get(name) or WITH_GROUPS[name]
    wanted = call(*real_rows(), **({"groups": GROUPS} if name in WITH_GROUPS else {}))
    found = call(*GARBAGE, mask=RIGHT.astype(np.int64))
    for ours, theirs in zip(nested(found), nested(wanted), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_a_fit_remembers_its_mask_for_its_own_rows_only():
    r, plain = rjax.route(*GARBAGE, mask=RIGHT, **LINEAR), rjax.route(*real_rows(), **LINEAR)
    assert_same_routing(
        rjax.observe(r, GARBAGE[1], GARBAGE[0]), rjax.observe(plain, *real_rows()[1::-1])
    )
    assert_same_routing(rjax.observe(r, *real_rows()[1:]), plain)
    wanted = stats.intervals(plain, *real_rows(), groups=GROUPS, resamples=2)
    assert_array_equal(stats.intervals(r, *GARBAGE, resamples=2).R, wanted.R)
    finite = padded(lambda view: 9 * view)
    assert_array_equal(
        calculus.directions(r, finite[1]).encoder_r2,
        calculus.directions(plain, real_rows()[1]).encoder_r2,
    )
    other = calculus.directions(r, WHOLE[1][::-1]).encoder_patterns
    assert_allclose(other, calculus.directions(plain, WHOLE[1]).encoder_patterns, atol=1e-5)


def test_results_for_each_row_keep_the_places_of_the_rows():
    r = rjax.route(*GARBAGE, mask=RIGHT, **LINEAR)
    scores = np.asarray(r.scores(h=GARBAGE[1], mask=RIGHT).w)
    assert_allclose(scores[RIGHT], r.scores(h=real_rows()[1]).w, atol=1e-6)
    assert not scores[~RIGHT].any()
    top = calculus.top_rows(r, h=GARBAGE[1], mask=RIGHT, count=1).highest.w[0]
    assert_array_equal(top, scores.reshape(240, 2).argmax(0))


def test_the_model_of_an_ablation_sees_whole_sequences():
    r, seen = rjax.route(*WHOLE, mask=RIGHT, **LINEAR), []
    found = calculus.ablate(r, WHOLE[1], lambda h: seen.append(h) or h, encoder=[0], draws=1)
    assert_array_equal(seen[0], WHOLE[1])
    assert_array_equal(np.asarray(seen[1])[~RIGHT], WHOLE[1][~RIGHT])
    assert found.outputs.shape == WHOLE[1].shape


def test_weights_covariates_and_token_ids_go_by_position_or_by_sequence():
    tokens, weights, topic = RNG.integers(3, size=(24, 10)), RNG.random((24, 10)), np.arange(24) % 2
    options = {"k": 2, "kernel": (rjax.Delta(3), rjax.Linear(), rjax.Linear())}
    given = {"mask": RIGHT, "weights": np.where(RIGHT, weights, np.nan), "covariates": topic}
    found = rjax.route(np.where(RIGHT, tokens, -100), *GARBAGE[1:], **given, **options)
    given = {"weights": weights[RIGHT], "covariates": topic[GROUPS]}
    assert_same_routing(found, rjax.route(tokens[RIGHT], *real_rows()[1:], **given, **options))


def test_traced_padding_has_no_weight_and_no_gradient():
    @jax.jit
    @jax.value_and_grad
    def strengths(h, x, zero_padded, mask):
        options = {"k": 2, "kernel": rjax.Linear()}
        found = rjax.cca(x, h, mask=mask, **options), rjax.cca(*zero_padded, **options)
        return found[0].correlations.sum() + 2 * found[1].correlations.sum()

    value, slopes = strengths(GARBAGE[1], GARBAGE[0], padded(FILLS["zeros"])[:2], RIGHT)
    assert_allclose(value, 3 * rjax.cca(*real_rows()[:2], **LINEAR).correlations.sum(), rtol=1e-5)
    assert not np.asarray(slopes)[~RIGHT].any()
    assert np.isfinite(slopes).all()
    assert np.asarray(slopes)[RIGHT].all()


def test_a_stream_of_padded_sequences_is_tested_by_sequence():
    views = padded(FILLS["nan"])
    batches = [[view[part] for view in views] for part in (slice(9), slice(9, None))]
    r = rjax.route_stream(batches, **LINEAR)
    assert f"{np.sum(~RIGHT)} rows were left out" in r.advice()[0]
    unrelated = [(x, h, y[::-1]) for x, h, y in [WHOLE]]
    found, wanted = rjax.stream.evaluate(r, unrelated), rjax.evaluate(r, *unrelated[0])
    assert_array_equal(found.p_decoder, wanted.p_decoder)


def test_a_probe_leaves_padding_out():
    tokens = RNG.integers(50, size=(24, 10))
    targets = RNG.normal(size=(24, 10, 1))
    given = [np.where(RIGHT[..., None], view, 5.0) for view in (WHOLE[1], targets)]
    assert stats.linear_probe(*given, tokens).r2 > 0.5
    assert stats.linear_probe(*given, tokens, mask=RIGHT).r2 < 0.05
    assert stats.linear_probe(GARBAGE[1], 2 * GARBAGE[1][..., :1], tokens, mask=RIGHT).r2 > 0.99


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": RIGHT[:, :9]}, r"mask must have shape \(24, 10\)"),
        ({"mask": np.where(RIGHT, 0, -1e9)}, "mask must be 1 or True for a real row"),
        ({"mask": 0 * RIGHT}, "x has 0 real rows"),
        ({"y": WHOLE[2][:, :9]}, r"every view starts with .* y has shape \(24, 9, 2\)"),
        ({"mask": RIGHT | (np.arange(24) == 23)[:, None], "h": GARBAGE[1]}, "h has NaN.* row 23"),
        ({"h": padded(FILLS["nan"])[1]}, "h has NaN or infinity"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        rjax.route(**dict(zip("xhy", WHOLE, strict=True)) | changes)


@pytest.mark.parametrize("count", [1, 4])
def test_a_few_long_sequences_are_tested_as_series(count):
    views = [view.reshape(count, -1, view.shape[-1]) for view in WHOLE]
    found = rjax.validate(*views, **LINEAR)
    assert found.significant()[0].all()
    assert ("too few to swap" in repr(found)) == (count > 1)
    assert np.isfinite(stats.intervals(rjax.route(*views, **LINEAR), *views, resamples=2).R).all()
