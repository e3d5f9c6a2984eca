"""Processes, models and routing together."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax import models, processes
from tests.models.weights import built

KEYS = jax.random.split(jax.random.key(0), 9)


def trained_gru(process, steps, **options):
    def build(rngs):
        return models.GRU(process.symbols, width=32, rngs=rngs)

    options |= {"length": 24, "batch": 16, "learning_rate": 1e-2}
    run = rjax.train_on_process(build, process, steps=steps, **options)
    assert abs(run.history["loss"][0, -1] - run.optimum) < 0.02
    return run


def usual_count_of_decoder_modes(model, process, future):
    """The median over samples, since each finds a spurious mode one time in twenty."""
    kernel = rjax.Linear(), rjax.Linear(), rjax.Delta(process.symbols)
    options = {"past": 8, "future": future, "sequences": 400, "k": (2, 6), "kernel": kernel}
    found = [
        rjax.route_model(model, process, "hidden.0", key=k, permutations=199, **options)
        for k in KEYS
    ]
    return np.median([validation.significant()[1].sum() for validation in found])


@pytest.mark.slow
def test_a_gru_on_mess3_has_two_decoder_modes():
    p = processes.mess3()
    assert usual_count_of_decoder_modes(trained_gru(p, 400).model, p, 2) == 2


@pytest.mark.slow
def test_a_gru_on_rrxor_gains_its_fourth_mode_by_training():
    p = processes.rrxor()
    run = trained_gru(p, 1200)
    assert usual_count_of_decoder_modes(run.model, p, 4) == 4
    assert usual_count_of_decoder_modes(run.at(0), p, 4) < 4


@pytest.mark.slow
def test_a_gru_on_an_ehmm():
    p = processes.random_ehmm(KEYS[0], 7, 3).local_distribution()
    run = trained_gru(p, 800)
    trained, untrained = (
        rjax.route_model(run.at(step), p, "hidden.0", k=3, sequences=512) for step in (None, 0)
    )
    assert trained.routing.converged
    assert trained.significant()[1].all()
    assert trained.decoder.sum() > untrained.decoder.sum()

    probes = rjax.probe_model(run, p, checkpoints=[0, 800], sequences=256)
    assert_allclose(probes.r2[0], probes.untrained, atol=1e-6)
    assert probes.r2[1, 0] > max(probes.untrained[0], probes.decoy[1, 0], probes.next_token)
    assert probes.beyond["both"][1, 0] > probes.untrained_beyond["both"][0]
    assert len(rjax.plot(probes).axes[0].lines) == 6


class Counter(linen.Module):
    """Its activation is the number of 1s that it has read, unless it is training."""

    bos: bool

    @linen.compact
    def __call__(self, tokens, train=True):
        counts = jnp.pad(tokens.cumsum(1), ((0, 0), (int(self.bos), 0)))[..., None]
        return linen.Dense(1, use_bias=False, name="count")(counts + 100 * train)


EVEN = processes.even()
COUNTED = {"past": 3, "future": 2, "sequences": 5, "length": 8}
COUNTED["variables"] = {"params": {"count": {"kernel": np.ones((1, 1))}}}
REAL = (np.arange(8) >= np.c_[[0, 2, 0, 0, 1]]) & (np.arange(8) < np.c_[[8, 8, 4, 5, 7]])


@pytest.mark.parametrize(
    ("bos", "options", "positions"),
    [
        (True, {}, [[3, 4, 5, 6]] * 5),
        (False, {"eval_mode": False}, [[3, 4, 5, 6]] * 5),
        (True, {"mask": REAL}, [[3, 4, 5, 6], [5, 6], [], [3], [4, 5]]),
    ],
)
def test_the_views_line_up(bos, options, positions):
    views = rjax.model_views(Counter(bos), EVEN, "count", **COUNTED, **options)
    assert [views.positions[views.groups == group].tolist() for group in range(5)] == positions
    for past, hidden, future, group, read in zip(*map(np.asarray, views[:5]), strict=True):
        tokens = np.asarray(views.tokens)[group]
        assert_array_equal([*past, *future], tokens[read - 3 : read + 2])
        assert hidden == tokens[:read].sum() + 100 * ("eval_mode" in options)


def test_route_model_and_probe_model_get_real_rows_in_evaluation_mode(monkeypatch):
    for module, name in (("route_model", "validate"), ("probe_model", "probe")):
        module = importlib.import_module(f"rjax.workflows.networks.{module}")
        monkeypatch.setattr(module, name, lambda *views, **options: (views, options))

    (_, hidden, _), options = rjax.route_model(
        Counter(True), EVEN, "count", mask=lambda tokens: REAL, **COUNTED
    )
    assert options["groups"].tolist() == [0, 0, 0, 0, 1, 1, 3, 4, 4]
    assert np.max(np.asarray(hidden)) <= 6

    given = dict.fromkeys(("variables", "untrained"), COUNTED["variables"])
    (trained, _, tokens), options = rjax.probe_model(
        Counter(False), EVEN, layers=["count"], decoy=EVEN, sequences=5, length=9, **given
    )
    for found in (trained, options["untrained"]):
        assert_array_equal(found["count"], np.asarray(tokens).cumsum(1)[..., None])


class Bigram(nnx.Module):
    def __init__(self, rngs):
        self.table, self.logits = nnx.Param(np.zeros((2, 2), "f4")), models.Tap()

    def __call__(self, tokens):
        return self.logits(jnp.asarray(self.table[...])[tokens])


def test_another_experiment_is_not_resumed(tmp_path):
    options = {"length": 8, "batch": 5, "steps": 2, "directory": tmp_path}
    run = rjax.train_on_process(Bigram, processes.even(), **options)
    assert rjax.model_views(run, processes.even(), "logits", sequences=5).tokens.shape[1] == 8
    with pytest.raises(ValueError, match="process_fingerprint"):
        rjax.train_on_process(Bigram, processes.even(0.501), **options)
    with pytest.raises(ValueError, match="learning_rate"):
        rjax.train_on_process(Bigram, processes.even(), learning_rate=0.1, **options)


def test_bad_input():
    p, model = processes.mess3(), built(models.Transformer, 3, 5, width=4, heads=4, depth=1)
    masked = functools.partial(rjax.model_views, Counter(True), EVEN, "count", **COUNTED)
    for call, message in [
        (lambda: rjax.route_model(model, p, "resid"), "it has .*blocks.0.resid_post"),
        (lambda: rjax.route_model(model, p, "logits", past=8), "do not fit in the length 6"),
        (lambda: rjax.route_model(model, p, "blocks.0.attention.pattern"), "sees later tokens"),
        (lambda: rjax.route_model(model, processes.srrmod(), "logits"), "local or its global"),
        (
            lambda: rjax.route_model(model, processes.rrmod(5), "logits"),
            "symbols are 0 to 2",
        ),
        (lambda: masked(mask=REAL[0]), r"mask must have shape \(5, 8\)"),
        (lambda: masked(mask=~REAL), "mask leaves no 5 real tokens"),
        (lambda: rjax.probe_model(model, p), "needs untrained="),
        (
            lambda: rjax.train_on_process(lambda _: model, processes.even(), length=4, steps=1),
            "2 logits",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
