"""A routing quantity as part of a network's loss."""

import jax
import numpy as np
from flax import nnx
from numpy.testing import assert_allclose

import rjax
from rjax import models, processes
from rjax.workflows.networks.sequences import sample_batch
from tests.models.weights import built

PROCESS = processes.mess3()


def test_the_gradient_of_a_routing_matches_finite_differences(x64):
    model = built(models.Transformer, 3, 5, depth=1, width=8, activation=jax.nn.gelu, dtype=float)
    graph, params = nnx.split(model)
    params = jax.tree.map(np.asarray, params)
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), params)

    def quantity(params):
        views = rjax.model_views(
            nnx.merge(graph, params), PROCESS, "blocks.0.resid_post", past=2, sequences=100
        )
        kernel = rjax.Delta(3), rjax.Linear(), rjax.Delta(3)
        r = rjax.route(*views[:3], k=(3, 2), kernel=kernel)
        return r.sigma.sum() + r.tau.sum() + (r.R**2).sum()

    both = jax.jit(jax.value_and_grad(quantity))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, both(params)[1], direction)))
    up, down = (
        both(jax.tree.map(lambda leaf, d, s=step: leaf + s * d, params, direction))[0]
        for step in (1e-6, -1e-6)
    )
    assert abs(slope) > 0.01
    assert_allclose(slope, (up - down) / 2e-6, rtol=1e-5)


def test_training_on_a_routing_term_moves_it():
    """The state is pushed to hold the first token, which the next token hardly depends on."""

    def first_token_strength(model, tokens):
        hidden = models.capture(model, tokens[:, :-1], layers=["hidden.0"])["hidden.0"][:, -1]
        kernel = rjax.Delta(3), rjax.Linear(), rjax.Delta(3)
        return rjax.route(tokens[:, 0], hidden, tokens[:, -1], k=2, kernel=kernel).sigma.mean()

    def build(rngs):
        """The same weights for both seeds. Seed 0 is the control, so one program trains both."""
        model = built(models.GRU, 3, width=8)
        model.push = nnx.Variable(jax.random.key_data(rngs.default.key[...])[1])
        return model

    def penalty(model, tokens):
        return -first_token_strength(model, tokens) * model.push[...]

    run = rjax.train_on_process(build, PROCESS, length=8, steps=300, penalty=penalty, seeds=[0, 1])
    fresh = np.asarray(sample_batch(PROCESS, jax.random.key(1), 2000, 8))
    strength = jax.jit(first_token_strength)
    assert strength(run.at(seed=0), fresh) < 0.7
    assert strength(run.at(seed=1), fresh) > 0.9
    history = run.history
    assert_allclose(history["loss"], history["cross_entropy"] + history["penalty"], atol=1e-5)
