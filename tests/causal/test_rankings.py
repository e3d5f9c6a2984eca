"""Gradients along the path, and the real swaps that check them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rjax

X = np.float32(1 + 0.1 * np.random.default_rng(0).normal(size=(200, 12)))


class Branches(nnx.Module):
    def __init__(self, combine):
        self.parts, self.combine = nnx.List([rjax.models.Tap() for _ in range(12)]), combine

    def __call__(self, x):
        return self.combine([part(x[:, i : i + 1]) for i, part in enumerate(self.parts)])


def ranked(combine, **options):
    return rjax.contrast(Branches(combine), X, -X, layers="parts.*", **options)


def test_a_saturated_site_comes_first_where_the_plain_gradient_puts_it_last():
    def combine(parts):
        return jnp.tanh(5 * parts[0]) + 0.01 * sum(parts[1:])

    assert list(ranked(combine, steps=0))[-1] == "parts.0"
    found = ranked(combine)
    assert next(iter(found)) == "parts.0"
    assert list(found["parts.0"]) == pytest.approx([1 / 1.11] * 2, abs=0.02)
    assert sum(each.estimate for each in found.values()) == pytest.approx(1, abs=0.02)
    assert (sum(each.swapped is not None for each in found.values()), found.advice()) == (5, [])


def test_swaps_go_on_for_as_long_as_they_disagree():
    """Any of seven sites will do, so none does anything alone."""
    found = ranked(lambda parts: jax.nn.sigmoid(4 * (sum(parts[:7]) + 5.5)), checked=2)
    checked = {name: each for name, each in found.items() if each.swapped is not None}
    assert len(checked) == 10
    for number in range(7):
        assert list(checked[f"parts.{number}"]) == pytest.approx([1 / 7, 0], abs=0.03)
    assert "disagree on 7" in found.advice()[0]


def test_a_gradient_that_is_not_finite_is_an_error():
    with pytest.raises(ValueError, match=r"gradient of y in the layer 'parts\.0' has NaN"):
        ranked(lambda parts: parts[0] + jnp.sqrt(0 * parts[0]))


def test_the_estimate_for_a_flax_models_embeddings_is_the_whole_change():
    model = rjax.models.Transformer(5, 6, width=8, depth=1, rngs=nnx.Rngs(0))
    a, b = np.random.default_rng(0).integers(5, size=(2, 60, 6))
    options = {"layers": "resid_pre", "y": lambda logits: jnp.tanh(3 * logits[:, -1, :1])}
    plain, found = (rjax.contrast(model, a, b, steps=steps, **options) for steps in (0, 8))
    assert abs(plain["blocks.0.resid_pre"].estimate - 1) > 0.2
    assert found["blocks.0.resid_pre"].estimate == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_the_path_between_embeddings_is_that_of_plain_hooks(padding):
    torch = pytest.importorskip("torch")
    from tests.sites.by_hand import texts, tiny

    model, right = tiny("llama"), texts(padding="right")
    mask, (ids, other) = (torch.tensor(right[0]["attention_mask"]), [e["input_ids"] for e in right])
    start, end = (model.model.embed_tokens(torch.tensor(each)).detach() for each in (ids, other))

    def run(share):
        seen, embedded = [], (start + share * (end - start)).requires_grad_()
        with model.model.layers[0].mlp.register_forward_hook(lambda *given: seen.append(given[2])):
            logits = model(inputs_embeds=embedded, attention_mask=mask).logits
        return seen[0], logits[np.arange(12), mask.sum(1) - 1, 5]

    (h, y), (changed, new) = run(0), run(1)
    points = map(run, (np.arange(64) + 0.5) / 64)
    gradient = sum(torch.autograd.grad(y_, h_, (new - y).sign())[0] for h_, y_ in points) / 64
    wanted = (gradient * (changed - h)).sum() / (new - y).abs().sum()
    options = {"y": lambda output: output.logits[..., 5], "y_at": "last", "steps": 32}
    found = rjax.contrast(model, *texts(padding=padding), layers="0.mlp", checked=0, **options)
    assert found["model.layers.0.mlp"].estimate == pytest.approx(wanted.item(), abs=0.02)
