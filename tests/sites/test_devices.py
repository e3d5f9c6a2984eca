"""Rows stay on the model's device, and batches change nothing but the memory that is needed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rjax
from rjax.sites.totals import Totals
from tests.causal.test_trace import figures

torch = pytest.importorskip("torch")
from tests.crossings import numbers_leaving  # noqa: E402
from tests.sites.by_hand import texts, tiny  # noqa: E402


def traced(model, count=40, **options):
    inputs, against = texts(count, padding="right")
    variables = {"odd": inputs["input_ids"][:, 1] % 2, "token": inputs["input_ids"] * 1.0}
    return rjax.trace(model, inputs, variables=variables, against=against, k=2, **options)


def assert_same(found, right, atol=2e-4):
    assert_allclose(figures(found), figures(right), atol=atol)
    for name, layer in right.layers.items():
        for kind in ("observed", "causal"):
            ours, theirs = getattr(found.layers[name], kind), getattr(layer, kind)
            assert_allclose([ours.sigma, ours.tau], [theirs.sigma, theirs.tau], atol=atol)
    for name, contrast in right.contrasts.items():
        assert found.contrasts[name].estimate == pytest.approx(contrast.estimate, abs=atol)


def test_eight_times_the_rows_send_no_more_to_the_host():
    model, plain, with_variables, with_maps = tiny("llama"), [], [], []
    for count in (128, 1024):
        inputs, against = texts(count, padding="right")
        with numbers_leaving() as leaving:
            rjax.trace(model, inputs, against=against, k=2, batch_size=count // 2)
        with numbers_leaving() as more:
            traced(model, count, batch_size=count // 2, maps=False)
        with numbers_leaving() as most:
            traced(model, count, batch_size=count // 2)
        plain, with_variables, with_maps = plain + leaving, with_variables + more, with_maps + most
    assert 0 < plain[1] <= plain[0] * 1.01
    # How many regressions are tried depends on the data. One row of one layer would be 24.
    assert with_variables[1] - with_variables[0] < 4 * (1024 - 128) * 9
    # A variable's map also asks, in each pass, whether each row of each layer has changed.
    assert with_maps[1] - with_maps[0] < 12 * (1024 - 128) * 9


def test_the_size_of_a_batch_changes_nothing():
    model = tiny("gpt2")
    assert_same(traced(model, batch_size=3), traced(model))


def test_a_batch_that_runs_out_of_memory_is_tried_smaller():
    model, room, refused = tiny("gpt2"), [45], []

    def limited(module, args):
        if args[0].shape[:2].numel() > room[0]:
            refused.append(len(args[0]))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    right = traced(model)
    model.transformer.h[1].register_forward_pre_hook(limited)
    assert_same(traced(model), right)
    assert 2 <= len(refused) <= 8  # the smaller size is remembered
    room[0] = 29
    with pytest.raises(MemoryError, match="too little memory for a batch of 1, with 30 positions"):
        rjax.trace(model, texts(length=30)[0])


def test_batches_go_by_the_free_memory(monkeypatch):
    model, largest = tiny("gpt2"), []
    for free in (10**7, 4 * 10**6):
        monkeypatch.setattr("rjax.numerics.devices.free_bytes_beside", lambda _, n=free: n)
        sizes = []
        with model.lm_head.register_forward_pre_hook(lambda _, a, s=sizes: s.append(len(a[0]))):
            rjax.trace(model, texts(400)[0], k=2)
        largest.append(max(sizes))
    assert largest[0] / largest[1] == pytest.approx(2.5, rel=0.15)


@pytest.mark.filterwarnings("ignore:Module .* has no|Some parameters are on the meta")
def test_a_model_that_accelerate_has_spread_gives_the_same(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tiny("llama")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    places |= {f"model.{name}": "cpu" for name in ("layers.0", "layers.2", "norm", "rotary_emb")}
    spread = accelerate.dispatch_model(tiny("llama"), places, offload_dir=tmp_path)
    x = texts(40)[0]["input_ids"][..., None] * 1.0
    assert_same(traced(spread, x=x), traced(model, x=x))


def test_other_kernels_take_rows_through_a_stream():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
    x = np.random.default_rng(0).normal(size=(4000, 2)).astype(np.float32)
    options = {"k": 2, "kernel": rjax.RBF(), "ridge": rjax.Relative(0.01)}
    found = rjax.trace(model, x, layers="1", batch_size=300, **options).layers["1"]
    h = model[:2](torch.tensor(x)).detach()
    observed = rjax.route(x[:2000], h[:2000], model[2](h[:2000]).detach(), **options)
    assert_allclose(found.observed.tau, observed.tau, atol=0.02)
    causal = rjax.causal.route(x[:2000], h[:2000], model[2], **options)
    assert_allclose(found.causal.tau, causal.tau, atol=0.05)
    assert found.used == pytest.approx(1, abs=1e-4)


@given(st.integers(0, 999), st.sampled_from([np.asarray, torch.tensor]))
def test_totals_lose_no_digits_to_a_large_mean(seed, array):
    rng, totals = np.random.default_rng(seed), Totals()
    rows = (1e4 + rng.normal(size=(30, 4, 300))).astype(np.float32)
    real = rng.random((30, 4)) < 0.7
    for part in np.split(np.arange(30), np.sort(rng.integers(1, 30, 3))):
        totals.add({"h": array(np.where(real[..., None], rows, np.nan)[part])}, real[part], ["hh"])
    right = np.cov(rows[real].astype(float).T, bias=True)
    assert_allclose(totals.covariance("h", "h"), right, atol=1e-5)
