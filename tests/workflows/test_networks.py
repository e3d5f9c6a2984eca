"""Processes, models and routing together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import rjax
from rjax import models, processes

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
    """Its activation is the number of 1s that it has read."""

    bos: bool

    @linen.compact
    def __call__(self, tokens):
        counts = jnp.pad(tokens.cumsum(1), ((0, 0), (int(self.bos), 0)))[..., None]
        return linen.Dense(1, kernel_init=linen.initializers.ones, name="count")(counts)


@pytest.mark.parametrize("bos", [True, False])
def test_the_views_line_up(bos):
    model = Counter(bos)
    variables = model.init(KEYS[0], np.zeros((1, 1), int))
    options = {"past": 3, "future": 2, "sequences": 5, "length": 8, "variables": variables}
    views = rjax.model_views(model, processes.even(), "count", **options)
    assert views.positions.tolist() == [3, 4, 5, 6] * 5
    for past, hidden, future, group, read in zip(*map(np.asarray, views[:5]), strict=True):
        tokens = np.asarray(views.tokens)[group]
        assert_array_equal([*past, *future], tokens[read - 3 : read + 2])
        assert hidden == tokens[:read].sum()


def test_another_experiment_is_not_resumed(tmp_path):
    def build(rngs):
        return models.GRU(2, width=2, rngs=rngs)

    options = {"length": 7, "steps": 2, "directory": tmp_path}
    run = rjax.train_on_process(build, processes.even(), **options)
    assert rjax.model_views(run, processes.even(), "logits").tokens.shape[1] == 7
    with pytest.raises(ValueError, match="process_fingerprint"):
        rjax.train_on_process(build, processes.even(0.501), **options)
    with pytest.raises(ValueError, match="learning_rate"):
        rjax.train_on_process(build, processes.even(), learning_rate=0.1, **options)


def test_bad_input():
    p, model = (
        processes.mess3(),
        models.Transformer(3, 5, width=4, heads=4, depth=1, rngs=nnx.Rngs(0)),
    )
    for call, message in [
        (lambda: rjax.route_model(model, p, "resid"), "it has .*blocks.0.resid_post"),
        (lambda: rjax.route_model(model, p, "logits", past=8), "do not fit in the length 6"),
        (lambda: rjax.route_model(model, p, "blocks.0.attention.pattern"), "sees later tokens"),
        (lambda: rjax.route_model(model, processes.srrmod(), "logits"), "local or its global"),
        (
            lambda: rjax.route_model(model, processes.rrmod(5), "logits"),
            "symbols are 0 to 2",
        ),
        (lambda: rjax.probe_model(model, p), "needs untrained="),
        (
            lambda: rjax.train_on_process(lambda _: model, processes.even(), length=4, steps=1),
            "2 logits",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
