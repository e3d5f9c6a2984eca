import dataclasses
import gc
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax import stream
from rjax.io.checkpoint import Digest
from rjax.solvers.moments import Moments
from rjax.solvers.totals import Count, Totals
from rjax.stats.evaluate_stream import KeptRows
from tests import systems
from tests.compare import compilations

LONG = systems.network(13_000)
SHORT = tuple(view[:200] for view in LONG)
NEW = tuple(view[200:400] for view in LONG)
NYSTROM = {"method": rjax.Nystrom(24)}
LINEAR = {"kernel": rjax.Linear()}


def cut(views, *places):
    return list(zip(*(np.split(view, places) for view in views), strict=True))


def evenly(views, size):
    return cut(views, *range(size, len(views[0]), size))


def assert_same_routing(found, expected, atol=2e-4):
    for name in ("sigma", "R", "tau"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=atol, err_msg=name)


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(assert_array_equal, found, expected)


@pytest.fixture(scope="module")
def empty():
    return stream.init(*SHORT, **NYSTROM)


@pytest.fixture(scope="module")
def routing():
    return rjax.route_stream([SHORT], k=2, **NYSTROM)


@pytest.fixture(scope="module")
def whole():
    return rjax.route_stream([LONG], k=2, sample=SHORT, **NYSTROM)


def test_uneven_batches_give_what_route_gives():
    options = {"k": 2, "key": jax.random.key(3), **NYSTROM}
    expected = rjax.route(*SHORT, **options)
    found = rjax.route_stream(iter(cut(SHORT, 0, 1, 1, 2, 77)), **options)
    assert found.converged
    assert_same_routing(found, expected)
    assert_allclose(found.h.ridge, expected.h.ridge, rtol=1e-5)
    assert_allclose(found.approximation_error, expected.approximation_error, rtol=1e-3)
    assert_allclose(found.scores(h=NEW[1]).w, expected.scores(h=NEW[1]).w, atol=1e-3)


def test_a_long_stream_with_weights_an_offset_and_covariates_matches_the_definition():
    rng = np.random.default_rng(0)
    counts, topic = rng.integers(0, 3, 13_000), np.arange(13_000) // 5000
    counts[:4500] = 0  # a whole chunk with no weight
    one_hot = np.eye(3, dtype=np.float32)[topic]
    x, h, y = (np.float64(view) + topic[:, None] for view in LONG)
    rows = {"x": x, "h": h + 1e7, "y": y, "weights": counts, "covariates": one_hot}
    batches = [dict(zip(rows, parts, strict=True)) for parts in evenly(list(rows.values()), 999)]
    sample = stream.sample(batches, rows=200)
    found = rjax.route_stream(batches, k=2, sample=sample, **LINEAR)

    def whitened(view):
        view, table = np.repeat(view, counts, 0), np.repeat(np.float64(one_hot), counts, 0)
        left = view - table @ np.linalg.lstsq(table, view)[0]
        ridge = 0.1 / np.sqrt(len(view)) * view.var(0).sum() * np.eye(view.shape[1])
        return left @ np.linalg.inv(np.linalg.cholesky(left.T @ left + len(view) * ridge)).T

    (_, sigma, w), (_, tau, w_tilde) = (np.linalg.svd(whitened(v).T @ whitened(h)) for v in (x, y))
    assert_allclose([found.sigma, found.tau], [sigma[:2], tau[:2]], atol=1e-5)
    assert_allclose(np.abs(found.R), np.abs(w[:2] @ w_tilde[:2].T), atol=1e-3)

    held_out = stream.evaluate(found, batches, tested_rows=200)
    scores = found.scores(x=x, h=h + 1e7)
    u, w = (np.repeat(np.float64(s[:, 0]), counts) for s in (scores.u, scores.w))
    topic = np.repeat(topic, counts)
    u, w = (s - (np.bincount(topic, s) / np.bincount(topic))[topic] for s in (u, w))
    assert_allclose(held_out.encoder[0], np.corrcoef(u, w)[0, 1], atol=1e-5)
    with pytest.raises(ValueError, match="fitted with covariates"):
        stream.evaluate(found, [NEW])


def test_neither_the_cuts_nor_a_reused_buffer_change_a_bit(whole):
    def refilled():
        buffers = [np.empty_like(view[:1000]) for view in LONG]
        for batch in evenly(LONG, 1000):
            for buffer, view in zip(buffers, batch, strict=True):
                buffer[:] = view
            yield buffers

    assert_identical(rjax.route_stream(refilled(), k=2, sample=SHORT, **NYSTROM), whole)
    assert_allclose(whole.h.relative_ridge, 0.1 / np.sqrt(13_000), rtol=1e-5)
    assert int(whole.provenance.streamed) == 13_000


def test_batches_are_let_go():
    held, most = [], 0

    def batches():
        nonlocal most
        for _ in range(12):
            batch = [view[:3000].copy() for view in LONG]
            held.append(weakref.ref(batch[1]))
            gc.collect(0)
            most = max(most, sum(ref() is not None for ref in held))
            yield batch

    rjax.route_stream(batches(), k=2, sample=SHORT, **NYSTROM)
    assert most <= 2


@pytest.mark.usefixtures("engine")
def test_steps_merge_in_any_order_and_compile_nothing_for_a_new_length(empty, routing):
    stream.update(empty, *map(jax.device_put, (view[:5] for view in SHORT)))
    batches = cut(SHORT, 0, 1, 20, 77)
    with compilations() as compiled:
        states = [stream.update(empty, *map(jax.device_put, batch)) for batch in batches]
    assert compiled == []
    merged = empty
    for state in reversed(states):
        merged = stream.merge(state, merged)
    assert (merged.rows, empty.rows) == (200, 0)
    assert_same_routing(stream.finalize(merged, k=2), routing)


def test_the_size_of_the_weights_does_not_matter(empty, routing):
    tiny = stream.update(empty, *SHORT, weights=np.full(200, 1e-36))
    assert_same_routing(stream.finalize(tiny, k=2), routing)


def test_merge_refuses_other_features(empty):
    filled = stream.update(empty, *SHORT)
    other = stream.update(stream.init(*SHORT, key=jax.random.key(1), **NYSTROM), *NEW)
    with pytest.raises(ValueError, match="different feature maps"):
        stream.merge(filled, other)
    both = jax.jit(stream.merge)
    assert stream.finalize(both(filled, stream.init(*SHORT, **NYSTROM)), k=2).converged
    with pytest.raises(ValueError, match="different feature maps"):
        stream.finalize(both(filled, other), k=2)


def test_scan_gives_the_eager_value_and_a_gradient_that_differences_confirm(empty, routing):
    x, h, y = SHORT

    def loss(r):
        return r.sigma.sum() + r.tau.sum() + (r.R**2).sum(), r.converged

    def streamed(h, x, state):
        batches = [view.reshape(4, 50, -1) for view in (x, h, y)]
        state, _ = jax.lax.scan(lambda s, batch: (stream.update(s, *batch), None), state, batches)
        return loss(stream.finalize(state, k=2))

    run = jax.jit(jax.value_and_grad(streamed, has_aux=True))
    with jax.numpy_dtype_promotion("strict"):
        (value, converged), gradient = run(h, x, empty)
        step = 0.02 * np.asarray(gradient) / np.linalg.norm(gradient)
        up, down = (run(h + sign * step, x, empty)[0][0] for sign in (1, -1))
        bad = run(h, np.where(np.arange(200)[:, None] == 150, np.nan, x), empty)
    assert converged
    assert_allclose(value, loss(routing)[0], atol=1e-4)
    assert_allclose((up - down) / 0.04, np.linalg.norm(gradient), rtol=5e-3)

    (value, converged), gradient = bad
    assert not converged
    assert np.isnan(value)
    assert np.isnan(gradient).all()


def test_sums_and_counts_hold_beyond_the_digits_of_float32():
    """Three million batches of 100 rows, of which the second half have another mean."""

    def batch(mean):
        return Moments(jnp.float32(100), {"a": mean[None]}, {("a", "a"): jnp.full((1, 1), 30.0)})

    def step(number, totals):
        return totals.plus(batch(jnp.where(number < 1_500_000, 5.0, 7.0)), jnp.float32(1))

    totals = jax.lax.fori_loop(
        0,
        3_000_000,
        step,
        jax.tree.map(jnp.zeros_like, Totals.of(batch(jnp.float32(0)), jnp.float32(0))),
    )
    found = [totals.weight, totals.moments.means["a"][0], totals.moments.covariance("a", "a")[0, 0]]
    assert_allclose(found, [3e8, 6, 1.3], rtol=1e-6)
    big = Count.of(np.uint32(2**32 - 1))
    assert int(big + big + Count.of(3)) == 2**33 + 1


def test_doubling_a_state_to_billions_of_rows_changes_only_the_default_ridge(routing):
    state = stream.update(stream.init(*SHORT, **NYSTROM), *SHORT)
    for _ in range(25):
        state = stream.merge(state, state)
    assert state.rows == 200 * 2**25
    found = stream.finalize(state, k=2)
    assert found.converged
    assert_allclose(found.h.relative_ridge, 1e-5, rtol=2e-3)  # where the default stops in float32
    assert_allclose(found.approximation_error, routing.approximation_error, rtol=1e-4)


def spoiled(view, row, value=np.nan):
    views = [array.copy() for array in (*LONG, np.ones(13_000))]
    views[view][row] = value
    return evenly(views, 700)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (spoiled(1, 12_345), "h has NaN or infinity in row 12345"),
        (spoiled(3, 5000, -1), "weights has a negative value in row 5000"),
        ([SHORT, (*SHORT[:2], SHORT[2][:7])], "batch 1: y has 7 rows, but x has 200"),
        ([SHORT, (SHORT[0], *SHORT[:2])], "batch 1: h has 3 columns, but earlier batches have 6"),
        ([SHORT[:2]], "batch 0: a batch is .* not 2 items"),
        (SHORT, "batch 0: a batch is .* not ndarray"),
        ([dict(zip("xhz", SHORT, strict=True))], "this one has x, h, z"),
        ([dict(zip("xhy", SHORT, strict=True), covariates=np.arange(200))], "one-hot"),
        ([dict(zip("xhy", SHORT, strict=True), covariates=np.ones(200))], "sample and every"),
        ([(*SHORT, np.zeros(200))], "0 rows of positive weight"),
        ([], "0 rows"),
    ],
)
def test_bad_batches_are_named(batches, message):
    with pytest.raises(ValueError, match=message):
        rjax.route_stream(batches, k=2, sample=SHORT, **NYSTROM)


def test_what_a_stream_cannot_do_is_refused(routing):
    with pytest.raises(ValueError, match="Exact needs all rows at once"):
        rjax.route_stream([SHORT], method=rjax.Exact())
    with pytest.raises(ValueError, match="read only once"):
        rjax.route_stream(iter([]))
    with pytest.raises(ValueError, match="first 8,192 rows have too little weight"):
        rjax.route_stream([(*LONG, np.arange(13_000) > 9000)])
    for analysis in (
        lambda: rjax.observe(routing, *SHORT[1:]),
        lambda: rjax.stats.intervals(routing, *SHORT),
        lambda: rjax.stats.perturbation_bounds(routing),
    ):
        with pytest.raises(ValueError, match="a stream does not keep them"):
            analysis()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (rjax.Nystrom(24), "landmarks miss .* of h, against"),
        (rjax.Fourier(24), "kernel on h finds"),
    ],
)
def test_a_sorted_stream_is_flagged_unless_the_sample_is_drawn_from_all_of_it(method, message):
    x, h, y = (view[:1000] for view in LONG)
    batches = evenly((x, h + 4 * np.eye(6, dtype=np.float32)[np.arange(1000) // 250], y), 200)
    with pytest.warns(rjax.ConvergenceWarning, match=f"unlike its sample .*{message}"):
        first = rjax.route_stream(batches, k=2, method=method, sample=batches[0])
    assert not first.converged
    assert (first.h.drift.poor, first.x.drift.poor) == (True, False)
    drawn = rjax.route_stream(batches, k=2, method=method, sample=stream.sample(batches, rows=200))
    assert drawn.converged


def test_a_column_that_was_constant_in_the_sample_is_flagged_when_it_varies():
    x, h, y = SHORT
    asleep = np.where(np.arange(h.shape[1]) == 0, 0, h).astype(np.float32)
    kernel = rjax.Linear(), rjax.Standardized(rjax.Linear()), rjax.Linear()
    assert rjax.route_stream([(x, asleep, y)], k=2, kernel=kernel).converged
    with pytest.warns(rjax.ConvergenceWarning, match="columns of h that were dropped"):
        rjax.route_stream([SHORT], k=2, kernel=kernel, sample=(x, asleep, y))


def test_a_sample_smaller_than_m_says_how_many_landmarks_it_gave():
    state = jax.eval_shape(lambda: rjax.stream.init(*SHORT, method=rjax.Nystrom(1024)))
    assert "method=Nystrom(m=200)" in repr(state)


def test_a_checkpoint_sees_other_data_under_an_offset_and_before_a_short_last_chunk(tmp_path):
    x, h, y = (view[:4097] for view in LONG)
    job = {"k": 2, "sample": SHORT, "checkpoint": tmp_path / "c", **NYSTROM}
    rjax.route_stream([(x, h, y)], **job)
    with pytest.raises(ValueError, match="other data"):
        rjax.route_stream(Seekable((x, np.r_[-h[:-1], h[-1:]], y)), **job)
    first, other, rounded = (Digest.of({"x": a + np.float32(3e4)}) for a in (h, -h, h + 1e-7))
    assert first.matches(rounded)
    assert not first.matches(other)


def test_the_sample_is_even_and_does_not_depend_on_the_cuts():
    rows = (np.arange(50_000),) * 3 + (np.arange(50_000) % 5,)
    drawn = stream.sample(evenly(rows, 777), rows=2000)
    assert_identical(drawn, stream.sample([rows], rows=2000))
    places = drawn["h"][:, 0]
    assert len(np.unique(places)) == 2000
    assert_array_equal(drawn["weights"], places % 5)
    assert drawn["weights"].all()
    assert np.abs(np.bincount(places // 5000) - 200).max() < 4 * np.sqrt(200)
    other = stream.sample([rows], rows=2000, key=jax.random.key(1))["h"]
    assert len(np.intersect1d(places, other)) < 200


def test_a_saved_state_goes_on_as_the_original(empty, routing, tmp_path):
    state = stream.update(empty, *SHORT)
    for result in (routing, state):
        rjax.save(tmp_path / "saved", result)
        assert_identical(rjax.load(tmp_path / "saved"), result)
    loaded = stream.update(rjax.load(tmp_path / "saved"), *NEW)
    assert_identical(stream.merge(loaded, empty), stream.merge(stream.update(state, *NEW), empty))


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """It was written once, after 150 of these rows. Never regenerate it."""
    stored = Path(__file__).parents[1] / "io" / "format_1" / "checkpoint.safetensors"
    (tmp_path / "c").write_bytes(stored.read_bytes())
    state = rjax.load(stored).state
    assert state.rows == 150
    options = {"kernel": (rjax.Linear(), rjax.RBF(), rjax.Linear()), "method": rjax.Nystrom(8)}
    found = rjax.route_stream([SHORT], k=2, checkpoint=tmp_path / "c", **options)
    scores = found.scores(x=SHORT[0], h=SHORT[1])
    assert_allclose(np.mean(scores.u * scores.w, 0), found.sigma, atol=1e-5)
    assert_allclose(np.mean(scores.w, 0), 0, atol=1e-5)


KILLED = """
import os, signal, sys, rjax
from tests.systems import network
views = network(13_000)

def batches():
    for start in range(0, 13_000, 1000):
        if start == 10_000:
            os.kill(os.getpid(), signal.SIGKILL)
        yield [view[start : start + 1000] for view in views]

sample = [view[:200] for view in views]
rjax.route_stream(
    batches(), method=rjax.Nystrom(24), sample=sample, checkpoint=sys.argv[1], checkpoint_seconds=0
)
"""


@dataclasses.dataclass
class Seekable:
    views: tuple
    asked: int | None = None

    def from_row(self, start):
        self.asked = start
        return [[view[start:] for view in self.views]]


def test_a_killed_run_resumes_to_the_same_bits_and_only_on_the_same_job(whole, tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    process = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[2])
    assert process.returncode == -signal.SIGKILL
    assert rjax.load(path).state.rows == 8192
    left, job = path.read_bytes(), {"k": 2, "sample": SHORT, "checkpoint": path, **NYSTROM}

    x, h, y = LONG
    swapped = np.r_[1, 0, 2:13_000]
    for batches, changes, cause in [
        ([LONG], {"ridge": 0.1}, "another ridge"),
        ([LONG], {"kernel": rjax.RBF(scale=2.0)}, "another kernel"),
        ([LONG], {"method": rjax.Nystrom(25)}, "another method"),
        ([LONG], {"key": jax.random.key(1)}, "another key"),
        ([LONG], {"sample": NEW}, "another sample"),
        ([LONG], {"sample": None}, "another sample"),
        ([(x, h[swapped], y)], {}, "other data"),
        ([(*LONG, np.full(13_000, 2))], {}, "other data"),
        ([SHORT], {}, "other data"),
        (Seekable((x, -h, y)), {}, "other data"),
    ]:
        with pytest.raises(ValueError, match=f"was made with {cause}"):
            rjax.route_stream(batches, **job | changes)
    assert path.read_bytes() == left

    for batches in (evenly(LONG, 333), seekable := Seekable(LONG)):
        path.write_bytes(left)
        assert_identical(rjax.route_stream(batches, **job), whole)
    assert seekable.asked == 4096
    rounded = [np.nextafter(view, np.inf) for view in LONG]
    assert_identical(rjax.route_stream([rounded], **job), whole)


def test_many_layers_and_observables_share_one_pass(tmp_path):
    x, h, y = (view[:5000] for view in LONG)
    layers, outputs = {"late": h**3, 0: h[:, :4]}, {"y": y, "first": y[:, 0]}
    covariates = np.sin(np.arange(5000.0))

    def batches(layers, outputs):
        whole = {"x": x, "h": layers, "y": outputs, "covariates": covariates}
        for rows in np.array_split(np.arange(5000), 7):
            yield {name: pick(views, rows) for name, views in whole.items()}

    def pick(views, rows):
        return {n: v[rows] for n, v in views.items()} if isinstance(views, dict) else views[rows]

    sample = stream.sample(batches(layers, outputs), rows=1000)
    assert list(sample["h"]) == ["late", 0]
    options = {"k": 1, "sample": sample, "checkpoint": tmp_path / "c", **NYSTROM}
    found = rjax.route_stream(batches(layers, outputs), **options)
    assert list(found) == [(layer, output) for layer in layers for output in outputs]
    assert_identical(rjax.route_stream(batches(layers, outputs), **options)[0, "y"], found[0, "y"])
    evidence = stream.evaluate(found, batches(layers, outputs), permutations=19)
    for (layer, output), routing in found.items():
        own = sample | {"h": sample["h"][layer], "y": sample["y"][output]}
        alone = rjax.route_stream(
            batches(layers[layer], outputs[output]), k=1, sample=own, **NYSTROM
        )
        assert_identical(routing, alone)
        wanted = stream.evaluate(alone, batches(layers[layer], outputs[output]), permutations=19)
        assert_identical(evidence[layer, output], wanted)
    assert list(rjax.route_stream([(x, h, outputs)], k=1, **LINEAR)) == [("h", "y"), ("h", "first")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": SHORT[1]}, r"batch 1: h\['b'\] must be in every batch"),
        ({"a": SHORT[1], "b": SHORT[1] * np.inf}, r"h\['b'\] has NaN or infinity in row 200"),
        ({("a", 1): SHORT[1]}, "named by text or integers"),
        ({}, "dicts of one or more"),
    ],
)
def test_a_bad_view_of_a_dict_is_named(second, message):
    x, h, y = SHORT
    with pytest.raises(ValueError, match=message):
        rjax.route_stream([(x, {"a": h, "b": h}, y), (x, second, y)], **LINEAR)


def as_dicts(views, groups, size):
    names = ("x", "h", "y", "groups")
    return [dict(zip(names, parts, strict=True)) for parts in evenly((*views, groups), size)]


def test_held_out_evidence_is_that_of_evaluate(routing):
    views, groups = (NEW[0], NEW[1], NEW[2][::-1]), (np.arange(200) // 10).astype(str)
    found = stream.evaluate(routing, as_dicts(views, groups, 33))
    expected = rjax.evaluate(routing, *views, groups=groups)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), found, expected)
    assert found.p_encoder[0] < 0.01 < found.p_decoder[0]


def test_held_out_correlations_use_all_rows(routing):
    found = stream.evaluate(routing, as_dicts(LONG, np.arange(13_000) // 2, 999), tested_rows=200)
    scores = routing.scores(x=LONG[0], h=LONG[1])
    expected = [np.corrcoef(scores.u[:, j], scores.w[:, j])[0, 1] for j in range(2)]
    assert_allclose(found.encoder, expected, atol=1e-5)
    assert_allclose(found.p_encoder, 1e-3)


def test_p_values_keep_their_level_on_dependent_rows_that_outnumber_those_tested(routing):
    """Each row comes twice, so rows are not independent, and the views share only position."""
    rng, groups, rejected = np.random.default_rng(0), np.arange(600) // 2, []
    for _ in range(250):
        views = [view[rng.integers(0, 13_000, 300)][groups] for view in LONG]
        views = [view + np.float32(np.arange(600) % 2)[:, None] / 2 for view in views]
        found = stream.evaluate(
            routing, as_dicts(views, groups, 251), tested_rows=200, permutations=99
        )
        rejected += [np.asarray(p)[0] <= 0.05 for p in (found.p_encoder, found.p_decoder)]
    assert abs(np.mean(rejected) - 0.05) < 3 * np.sqrt(0.05 * 0.95 / 500)


@pytest.mark.parametrize(
    ("groups", "series", "count", "length"),
    [
        (np.arange(40_000) % 8000, False, 256, 5),
        (np.arange(40_000) // 400, False, 64, 20),
        (np.arange(40_000) % 10, True, 10, 128),
        (None, True, 1, 1280),
    ],
)
def test_the_test_keeps_the_starts_of_whole_groups(groups, series, count, length):
    kept = KeptRows(1280, np.zeros(2, np.uint32), series=series)
    for places in np.split(np.arange(40_000), 40):
        rows = {"place": places, "weights": np.ones(1000)}
        kept.add(rows, None if groups is None else groups[places])
    places = kept.result()[0]["place"]
    groups = np.zeros(40_000) if groups is None else groups
    chosen = np.unique(groups[places])
    assert len(chosen) == count
    starts = [np.flatnonzero(groups == group)[:length] for group in chosen]
    assert_array_equal(places, np.sort(np.concatenate(starts)))
