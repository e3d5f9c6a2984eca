"""Blocks, heads and MLPs of many architectures are what plain hooks on hand-picked modules give."""

import numpy as np
import pytest

import rjax

torch = pytest.importorskip("torch")
from tests.sites.by_hand import HEADS, WIDTH, shares, texts, tiny  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`:DeprecationWarning")

HEAD = slice(WIDTH // HEADS, 2 * WIDTH // HEADS)
GROUPED = {"num_key_value_heads": 1, "head_dim": WIDTH // HEADS}
EXPERTS = GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}
LLAMA = "model.layers.1", "self_attn", "self_attn.o_proj", "mlp.down_proj"
BERT = "attention", "attention.output.dense", "output.dense"
FUSED = "self_attention", "self_attention.dense", "mlp.dense_4h_to_h"
PLAIN = "self_attn", "self_attn.out_proj", "fc2"
ROTATED = {"rotary_dim": 4, "intermediate_size": None}
MASKED = {"task": "ForMaskedLM"}
BART = {"task": "ForSeq2SeqLM", "decoder_layers": 3, "decoder_attention_heads": HEADS}
BART |= {"encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "decoder_start_token_id": 2}
T5 = {"task": "ForSeq2SeqLM", "d_kv": 8, "d_ff": 40, "num_decoder_layers": 3}
T5 |= {"decoder_start_token_id": 0}

# A block; within it the attention, the layer that takes its heads, and the one that ends its MLP.
TEXT = {
    "gpt2": ("transformer.h.1", "attn", "attn.c_proj", "mlp.c_proj", {}),
    "gpt_bigcode": ("transformer.h.1", "attn", "attn.c_proj", "mlp.c_proj", {}),
    "gpt_neo": (
        *("transformer.h.1", "attn", "attn.attention.out_proj", "mlp.c_proj"),
        {"attention_types": [[["global"], 3]]},
    ),
    "gptj": ("transformer.h.1", "attn", "attn.out_proj", "mlp.fc_out", ROTATED),
    "gpt_neox": ("gpt_neox.layers.1", "attention", "attention.dense", "mlp.dense_4h_to_h", {}),
    "bloom": ("transformer.h.1", *FUSED, {}),
    "falcon": ("transformer.h.1", *FUSED, {}),
    "mpt": ("transformer.blocks.1", "attn", "attn.out_proj", "ffn.down_proj", {}),
    "opt": ("model.decoder.layers.1", *PLAIN, {"ffn_dim": 40, "word_embed_proj_dim": WIDTH}),
    "xglm": ("model.layers.1", *PLAIN, {"ffn_dim": 40}),
    "phi": ("model.layers.1", "self_attn", "self_attn.dense", "mlp.fc2", {}),
    "starcoder2": (*LLAMA[:3], "mlp.c_proj", GROUPED),
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), (*LLAMA, GROUPED)
    ),
    **dict.fromkeys(("phi3", "olmo", "olmo2", "cohere", "granite", "stablelm"), (*LLAMA, GROUPED)),
    "mixtral": (*LLAMA[:3], "mlp", EXPERTS),
    "bert": ("bert.encoder.layer.1", *BERT, MASKED),
    "roberta": ("roberta.encoder.layer.1", *BERT, MASKED),
    "electra": ("electra.encoder.layer.1", *BERT, MASKED),
    "deberta-v2": ("deberta.encoder.layer.1", *BERT, MASKED),
    "mpnet": ("mpnet.encoder.layer.1", "attention", "attention.attn.o", "output.dense", MASKED),
    "distilbert": (
        *("distilbert.transformer.layer.1", "attention", "attention.out_lin", "ffn.lin2"),
        MASKED | {"hidden_dim": 40},
    ),
    "modernbert": (
        *("model.layers.1", "attn", "attn.Wo", "mlp.Wo"),
        MASKED | {"cls_token_id": 1, "sep_token_id": 2},
    ),
    "bart": ("model.encoder.layers.1", *PLAIN, BART),
    "t5": (
        *("encoder.block.1", "layer.0", "layer.0.SelfAttention.o", "layer.1.DenseReluDense.wo"),
        T5,
    ),
}
SOUND = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
SOUND |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PATCHES = {"task": "ForImageClassification", "image_size": 8, "patch_size": 4}


def last_difference(output):
    return output.logits[:, -1, 5:6] - output.logits[:, -1, 6:7]


def class_difference(output):
    return output.logits[:, :1] - output.logits[:, 1:2]


def assert_as_by_hand(model, pair, y, paths, plain=None):
    """`plain` is the same pair and y, as the hooks take them."""
    block, attention, projection, mlp = paths
    sites = {
        block: (block,),
        f"{block}.mlp": (f"{block}.{mlp}",),
        f"{block}.{attention}.heads.1": (f"{block}.{projection}", HEAD),
    }
    found = rjax.contrast(model, *pair, layers=list(sites), y=y, steps=0, checked=99)
    for name, site in sites.items():
        right = shares(model, *(plain or (*pair, y)), *site)
        assert abs(right[1]) > 1e-4, name
        assert list(found[name]) == pytest.approx(right, rel=2e-3, abs=2e-5), name
    assert sum(name.startswith(f"{block}.{attention}.heads.") for name in found) == HEADS


@pytest.mark.parametrize("family", TEXT)
def test_text_models_padded_on_the_left(family):
    """Each text gets what it would alone, which many models give only if padded on the right."""
    *paths, sizes = TEXT[family]
    model, left, right = tiny(family, **sizes), texts(padding="left"), texts(padding="right")
    ends = right[0]["attention_mask"].sum(1) - 1
    if model.config.is_encoder_decoder:
        ends, decoder = -1, {"decoder_input_ids": texts()[0]["input_ids"]}
        left, right = ([each | decoder for each in pair] for pair in (left, right))

    def at_ends(output):
        return (output.logits[..., 5:6] - output.logits[..., 6:7])[np.arange(12), ends]

    assert_as_by_hand(model, left, last_difference, paths, (*right, at_ends))


@pytest.mark.parametrize("family", ["vit", "dinov2", "wav2vec2"])
def test_images_and_sound(family):
    if family == "wav2vec2":
        model, name, shape = tiny(family, "ForAudioClassification", **SOUND), "input_values", (60,)
    else:
        model, name, shape = tiny(family, **PATCHES), "pixel_values", (3, 8, 8)
    pair = [{name: each} for each in np.random.default_rng(0).random((2, 12, *shape), np.float32)]
    blocks = list(rjax.trace(model, pair[0], k=2).layers)
    assert [name[-1] for name in blocks] == list("012")
    modules = dict(model.get_submodule(blocks[1]).named_modules())
    products = [name for name, module in modules.items() if isinstance(module, torch.nn.Linear)]
    assert len(products) == 6  # queries, keys, values, the heads' output, and the MLP's two
    paths = blocks[1], "attention", products[3], products[5]
    assert_as_by_hand(model, pair, class_difference, paths)


def test_each_call_of_a_shared_block_is_a_site():
    model, pair = tiny("albert", **MASKED, embedding_size=8), texts()
    found = rjax.contrast(model, *pair, y=last_difference, checked=99)
    group = "albert.encoder.albert_layer_groups.0"
    head = f"{group}.albert_layers.0.attention.heads.1"
    assert {f"{group}[{call}]" for call in range(3)} < found.keys()

    calls = []

    def second_call(module, args):
        calls.append(args[0].clone())
        if len(calls) == 5:
            calls[4][..., HEAD] = calls[1][..., HEAD]
        return calls[-1]

    def y(given):
        return last_difference(model(torch.tensor(given["input_ids"]))).detach()

    dense = model.get_submodule(f"{group}.albert_layers.0.attention.dense")
    with dense.register_forward_pre_hook(second_call):
        new, swapped = y(pair[1]), y(pair[0])
    change = new - (old := y(pair[0]))
    right = (change.sign() * (swapped - old)).sum() / change.abs().sum()
    assert found[f"{head}[1]"].swapped == pytest.approx(right.item(), abs=1e-4)


def test_heads_that_fail_their_check_are_not_offered():
    model = tiny("jetmoe", **EXPERTS | {"num_attention_heads": None, "head_dim": None})
    assert not any(".heads." in name for name in rjax.contrast(model, *texts()))
    with pytest.raises(ValueError, match="self_attention does not show its heads"):
        rjax.models.capture(model, **texts()[0], layers=["layers.0.self_attention.heads.0"])


def test_a_model_without_attention_has_blocks():
    model, pair = tiny("mamba", state_size=4), texts()
    found = rjax.contrast(model, *pair, y=last_difference, layers="mixer", steps=0, checked=3)
    right = shares(model, *pair, last_difference, "backbone.layers.1.mixer")
    assert list(found["backbone.layers.1.mixer"]) == pytest.approx(right, rel=2e-3)


class Mixer(torch.nn.Module):
    """Its names follow no convention, and its last product is no part of its MLP."""

    def __init__(self):
        super().__init__()
        self.look, self.think = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)
        self.gather = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(6, 6))
        self.unused = torch.nn.Linear(6, 6)

    def forward(self, x):
        x = x + self.gather(self.look(x.flip(1)))
        return x + self.think(x.tanh()) + 0 * self.unused(x)


def test_a_block_of_ones_own_is_described_and_checked():
    model, x = torch.nn.Sequential(Mixer(), Mixer()), torch.randn(4, 5, 6)
    rjax.models.describe_block(
        Mixer, attention="gather", projection="gather.1", heads=2, mlp="think"
    )
    found = rjax.models.capture(model, x, layers=["1.gather.heads.1", "1.mlp", "1.look", "1.think"])
    assert torch.equal(found["1.gather.heads.1"], found["1.look"].tanh()[..., 3:])
    assert torch.equal(found["1.mlp"], found["1.think"])

    rjax.models.describe_block(Mixer, attention="gather", projection="look", heads=2, mlp="unused")
    for name, reason in {"gather.heads.0": "not show its heads", "mlp": "do not add up"}.items():
        with pytest.raises(ValueError, match=reason):
            rjax.models.capture(model, x, layers=[f"1.{name}"])
