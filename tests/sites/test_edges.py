"""Edges of each family of transformers, against path patching by plain hooks."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from rjax.sites.adapter import adapter_for
from rjax.sites.edges import PairedRun, checked_wiring
from rjax.sites.inputs import Inputs
from rjax.sites.opening import Choice, opened
from rjax.workflows.tracing.contrast import counterfactuals

torch = pytest.importorskip("torch")
by_hand = pytest.importorskip("tests.sites.by_hand")

HEADS, WIDTH = 4, 6
_LLAMA = (
    "model.layers",
    "self_attn",
    [f"self_attn.{p}_proj" for p in "qkv"],
    "self_attn.o_proj",
    "mlp",
)
_GROUPED = {"num_key_value_heads": 2, "head_dim": WIDTH}
# The blocks, the attention, what makes its queries, keys and values, what takes its heads, the MLP.
FAMILIES = {
    "gpt2": ({}, ("transformer.h", "attn", ["attn.c_attn"] * 3, "attn.c_proj", "mlp")),
    "gpt_neox": (
        {},
        (
            "gpt_neox.layers",
            "attention",
            ["attention.query_key_value"] * 3,
            "attention.dense",
            "mlp",
        ),
    ),
    "llama": (_GROUPED, _LLAMA),
    "qwen3": (_GROUPED, _LLAMA),
    "gemma": (_GROUPED, _LLAMA),
    "gemma2": (_GROUPED, _LLAMA),
    "bert": (
        {"task": "ForMaskedLM"},
        (
            "bert.encoder.layer",
            "attention",
            [f"attention.self.{p}" for p in ("query", "key", "value")],
            "attention.output.dense",
            "output.dense",
        ),
    ),
}
# As (block, head or None for the MLP) and (block, head, which of q, k and v). None is an end.
EDGES = [
    (None, (1, 2, 1)),
    ((0, 1), (2, 3, 0)),
    ((0, None), (1, 1, 2)),
    ((0, 3), (2, None, None)),
    ((1, 0), None),
]


def y(output):
    return output.logits[:, -1, 3] - output.logits[:, -1, 4]


def built(family, **sizes):
    model = by_hand.tiny(family, num_attention_heads=HEADS, **FAMILIES[family][0] | sizes)
    for name, weights in model.named_parameters():
        if weights.ndim == 1:  # so that the norms' scales and all biases matter
            weights.data += 0.3 * torch.sin(torch.arange(len(weights)) * len(name))
    return model


def ungrouped(family, model):
    """The same function, with a key and a value for each head."""
    if "num_key_value_heads" not in FAMILIES[family][0]:
        return copy.deepcopy(model)
    other = built(family, num_key_value_heads=HEADS)
    other.load_state_dict(
        {
            name: each.view(2, WIDTH, -1).repeat_interleave(2, 0).flatten(0, 1)
            if name.endswith(("k_proj.weight", "v_proj.weight"))
            else each
            for name, each in model.state_dict().items()
        }
    )
    return other


def path_patched(family, model, inputs, against, edge, share):
    """Move the source, with all other heads and MLPs frozen. Then move only what the target got."""
    (blocks, _, reads, out, mlp), (source, target) = FAMILIES[family][1], edge
    blocks = model.get_submodule(blocks)
    points = {(n, "heads"): (block.get_submodule(out), True) for n, block in enumerate(blocks)}
    points |= {(n, "mlp"): (block.get_submodule(mlp), False) for n, block in enumerate(blocks)}
    points["input"] = blocks[0], True
    watched = {}
    if target and target[1] is not None:
        watched["read"] = blocks[target[0]].get_submodule(reads[target[2]]), False

    def run(given, new):
        seen = {}

        def visit(name, value):
            seen[name] = value
            return new.get(name, value)

        with torch.no_grad(), contextlib.ExitStack() as stack:
            for name, (module, is_before) in (points | watched).items():
                stack.enter_context(
                    module.register_forward_pre_hook(lambda _, a, n=name: (visit(n, a[0]), *a[1:]))
                    if is_before
                    else module.register_forward_hook(lambda _, a, value, n=name: visit(n, value))
                )
            return y(model(torch.tensor(given))).numpy(), seen

    (_, old), (_, new) = run(inputs, {}), run(against, {})
    frozen = {name: old[name].clone() for name in points}
    name = "input" if source is None else (source[0], "mlp" if source[1] is None else "heads")
    columns = (
        slice(None)
        if name == "input" or source[1] is None
        else slice(source[1] * WIDTH, (source[1] + 1) * WIDTH)
    )
    frozen[name][..., columns] += share * (new[name] - old[name])[..., columns]
    found, got = run(inputs, frozen)
    if target is None:
        return found
    if target[1] is None:
        return run(inputs, {(target[0], "mlp"): got[target[0], "mlp"]})[0]
    _, head, part = target
    slot = {"gpt2": part * HEADS + head, "gpt_neox": 3 * head + part}.get(family, head)
    read, columns = old["read"].clone(), slice(slot * WIDTH, (slot + 1) * WIDTH)
    read[..., columns] = got["read"][..., columns]
    return run(inputs, {"read": read})[0]


def named(family, edge):
    (blocks, attention, *_), (source, target) = FAMILIES[family][1], edge

    def name(block, head, part=None):
        ending = "" if part is None else f".{'qkv'[part]}"
        return f"{blocks}.{block}." + (
            "mlp" if head is None else f"{attention}.heads.{head}{ending}"
        )

    return name(*source) if source else "input", name(*target) if target else "output"


@pytest.mark.parametrize("family", FAMILIES)
def test_single_edges_against_path_patching(family):
    model, (inputs, against) = built(family), (each["input_ids"] for each in by_hand.texts(2))
    precise = ungrouped(family, model).double()
    # Two pairs, so that the one which is ranked on is the one whose example is shown.
    found = rjax.circuit(model, inputs, against, y=y, steps=0, routed=0, tolerance=0.9)
    ranked = found.edges[0].examples[0].sequence
    subject = opened(adapter_for(model, {}), Inputs.of(inputs, None), Choice(y=y))
    wiring = checked_wiring(subject, model)
    run = PairedRun(subject, wiring, np.arange(2), counterfactuals(subject, against, None))
    intact, other = (y(precise(torch.tensor(each))).detach().numpy() for each in (inputs, against))
    assert set(found.edges.sources[1:]) <= set(
        rjax.contrast(model, inputs, against, y=y, layers="*.mlp", checked=0, steps=0)
    )
    for edge in EDGES:
        ends = [
            path_patched(family, precise, inputs, against, edge, share)
            for share in (-1e-2, 1e-2, 1)
        ]
        slope = (ends[1] - ends[0]) / 2e-2 / (other - intact)
        assert_allclose(found.edges[named(family, edge)].score, slope[ranked], rtol=5e-3, atol=2e-4)
        others = np.delete(np.arange(len(found.edges)), wiring.number_of(named(family, edge)))
        assert np.abs(ends[2] - intact).max() > 1e-4
        assert_allclose(run.y_with(others).ravel(), ends[2], atol=2e-5)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_padding_and_batches_change_nothing_and_the_inputs_edges_add_up(family):
    model, found = built(family), []
    for padding, size in (("left", None), ("right", 2)):
        inputs, against = by_hand.texts(8, padding=padding)
        label = np.arange(8) % 2
        options = {"variables": {"label": (label, 1 - label)}, "routed": 1, "tolerance": 0.5}
        found.append(
            rjax.circuit(model, inputs, against, y_at="last", steps=8, batch_size=size, **options)
        )
    assert_allclose(found[0].input_share, 1, atol=0.1)
    assert found[0].edges.positions == ["before", "the change", "next", "later", "last"]
    assert found[0].faithfulness.keys() == found[1].faithfulness.keys()
    for edge in found[0].edges[:5]:
        other = found[1].edges[edge.source, edge.target]
        assert_allclose([other.score, other.rest], [edge.score, edge.rest], atol=1e-3)
        assert_allclose(sum(edge.positions.values()), edge.score, rtol=1e-4)
    assert_allclose(*(each.kept[0].routing.tau for each in found), rtol=1e-2, atol=1e-4)


def test_an_edges_routing_has_the_gradients_of_its_target_alone(monkeypatch):
    """The output reads the head through the last norm, and not through the later block."""
    model, (inputs, against) = built("gpt2"), (each["input_ids"] for each in by_hand.texts(200, 3))
    edge, spy = ("transformer.h.1.attn.heads.0", "output"), mock.Mock(wraps=rjax.causal.route)
    monkeypatch.setattr("rjax.causal.decoder.route", spy)
    routing = (
        rjax.circuit(model, inputs, against, y=y, routed=[edge], tolerance=0.9).edges[edge].routing
    )
    states = rjax.models.capture(model, inputs, layers=[edge[0], "h.2"])
    head, stream = (each.detach()[:, 1:] for each in states.values())
    (stream := stream.clone()).requires_grad_()
    logits = model.lm_head(model.transformer.ln_f(stream))[:, -1]
    (gradient,) = torch.autograd.grad((logits[:, 3] - logits[:, 4]).sum(), stream)
    gradients = (
        (gradient @ model.transformer.h[1].attn.c_proj.weight[:WIDTH].T).detach().flatten(0, 1)
    )
    rows = head.flatten(0, 1)
    held_out = torch.cdist(torch.tensor(spy.call_args.args[1]), rows).argmin(1)
    assert len(held_out) > len(rows) / 3
    rows, gradients = rows[held_out], gradients[held_out]
    wanted = rjax.causal.route(rows, rows, gradients=gradients, k=4, kernel=rjax.Linear())
    assert_allclose(routing.tau, wanted.tau, rtol=1e-2, atol=1e-4)


def test_half_precision_and_other_attention_give_nearly_the_same():
    model, pairs = built("llama"), by_hand.texts(8)
    exact = rjax.circuit(model, *pairs, y=y, routed=0, tolerance=0.9).edges[0]
    model.set_attn_implementation("sdpa")
    rough = rjax.circuit(model.bfloat16(), *pairs, y=y, routed=0, tolerance=0.9).edges
    assert_allclose(rough[exact.source, exact.target].score, exact.score, rtol=0.15)


@pytest.mark.parametrize(
    ("family", "sizes", "cause"),
    [
        ("bloom", {"intermediate_size": None}, "BloomBlock is not in the table"),
        ("granite", {"residual_multiplier": 0.5}, "give another output"),
        ("t5", {"task": "ForSeq2SeqLM", "d_kv": 8, "decoder_start_token_id": 0}, "two streams"),
    ],
)
def test_other_models_are_refused_with_the_cause(family, sizes, cause):
    with pytest.raises(ValueError, match=f"there is no circuit for .*{cause}"):
        rjax.circuit(by_hand.tiny(family, **sizes), *by_hand.texts())
