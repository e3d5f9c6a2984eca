"""Convolutions, wrapped models, and outputs that are not one softmax."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rjax
from tests.causal.test_trace import figures

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.sites.by_hand import WIDTH, texts, tiny  # noqa: E402

X = np.random.default_rng(0).normal(size=(200, 5)).astype(np.float32)


@pytest.mark.parametrize("sizes", [(4,), (4, 6), (4, 4)])
def test_a_convolutions_features_are_its_channels(sizes):
    torch.manual_seed(0)
    convolution = (nn.Conv1d, nn.Conv2d)[len(sizes) - 1](2, 4, 1)
    model = nn.Sequential(convolution, nn.Tanh(), nn.Flatten(), nn.Linear(4 * np.prod(sizes), 1))
    images = 0.02 * np.random.default_rng(0).normal(size=(200, 2, *sizes))
    images[:, 0] += 0.3 * X[:, 0].reshape(-1, *[1] * len(sizes))
    found = rjax.trace(model, images, layers=["0", "1"], variables={"tint": X[:, 0]}, k=2)
    for layer in found.layers.values():
        assert layer.effects.present["tint"] > 0.97
        assert layer.causal.scores(h=np.zeros((1, 4))).w_tilde.shape == (1, 2)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("resnet", {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1]}),
        ("convnext", {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1]}),
        ("swin", {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}),
    ],
)
def test_images_need_no_x(family, sizes):
    unset = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "hidden_size"])
    model = tiny(family, "ForImageClassification", image_size=32, **sizes | unset)
    images = np.random.default_rng(0).random((24, 3, 32, 32), np.float32)
    found = rjax.trace(model, images, k=2)
    assert len(found.layers) == 2
    for layer in found.layers.values():
        assert layer.used == pytest.approx(1, abs=1e-3)
        assert not layer.has_x
        assert np.isnan(layer.causal.sigma).all()
        assert layer.causal.tau[0] > 0


def test_padded_sound_has_a_mask_for_its_frames():
    sizes = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = tiny("wav2vec2", "ForCTC", **sizes)
    lengths = np.where(np.arange(24) % 2, 63, 31)
    mask = np.arange(63) < lengths[:, None]
    sound = {"input_values": np.random.default_rng(0).normal(size=(24, 63)) * mask}
    found = rjax.trace(model, sound | {"attention_mask": mask * 1}, at="last", k=2)
    for sequence, position, _ in found.layers["wav2vec2.encoder.layers.2"].highest[0]:
        assert position == {63: 14, 31: 6}[lengths[sequence]]


def test_a_speech_recogniser_has_an_encoder_and_a_decoder():
    sizes = {"num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 1}
    sizes |= {"decoder_layers": 2, "decoder_attention_heads": 3}
    model = tiny("whisper", "ForSpeechSeq2Seq", encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    found = rjax.trace(model, np.random.default_rng(0).normal(size=(24, 4, 12)), k=2).layers
    assert len(found) == 5
    assert_allclose([found[f"model.encoder.layers.{i}"].used for i in range(3)], 1, atol=1e-3)


class Embedder(nn.Sequential):
    """Its steps hand on a dict of features, as a SentenceTransformer's do."""

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny("bert", "")

        def forward(self, features):
            return features | {"token_embeddings": self.model(**features).last_hidden_state}

    class Pooling(nn.Module):
        def forward(self, features):
            real = features["attention_mask"][..., None]
            mean = (features["token_embeddings"] * real).sum(1) / real.sum(1)
            return features | {"sentence_embedding": mean}


def test_a_sentence_embedder_gives_its_embedding():
    model = Embedder(Embedder.Encoder(), Embedder.Pooling())
    found = rjax.trace(model, texts(60, 6)[0], k=2)
    assert list(found.layers) == [f"0.model.encoder.layer.{i}" for i in range(3)]
    for layer in found.layers.values():
        assert layer.used == pytest.approx(1, abs=1e-3)
        assert layer.observed.scores(y=np.zeros((1, WIDTH))).v.shape == (1, 2)


@pytest.mark.parametrize(
    ("task", "sizes", "y"),
    [
        ("ForSequenceClassification", {"problem_type": "multi_label_classification"}, None),
        ("ForSequenceClassification", {"num_labels": 1}, None),
        ("ForQuestionAnswering", {}, lambda out: torch.stack(list(out.values()), -1)),
    ],
)
def test_outputs_that_are_not_one_softmax_are_not_taken_for_it(task, sizes, y):
    model, inputs = tiny("bert", task, **sizes), texts(40, padding="left")[0]
    found = rjax.trace(model, inputs, at=1, k=2)
    y = y or (lambda out: out.logits)
    assert found.settings["metric"] == "covariance"
    told = rjax.trace(model, inputs, at=1, y=y, y_at="all", k=2)
    assert_allclose(figures(found), figures(told), atol=1e-4)


def test_a_y_sees_the_output_in_the_users_padding():
    model, pair = tiny("llama"), texts(padding="left")
    options, real = {"output_attentions": True}, pair[0]["attention_mask"][1] == 1
    with torch.no_grad():
        right = model(**{name: torch.tensor(each) for name, each in pair[0].items()}, **options)
    seen = []

    def y(output, rows):
        seen.extend((output.logits[i], output.attentions[1][i]) for i in np.flatnonzero(rows == 1))
        return output.logits[:, -1, :1]

    rjax.contrast(model, *pair, y=y, steps=0, checked=0, options=options)
    logits, weights = (each.detach() for each in seen[-1])
    assert_allclose(logits[real], right.logits[1, real], atol=1e-4)
    assert_allclose(weights[:, real], right.attentions[1][1][:, real], atol=1e-4)


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.5), nn.Tanh()) for _ in range(3))
        self.blocks, self.call = nn.ModuleList(layers), call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return x[:, :2]


def compiled(model):
    """It has a graph already, in which no hook would fire."""
    model = torch.compile(model, backend="eager")
    model(torch.tensor(X[:3]))
    return model


WRAPPED = {
    "reentrant": lambda: Stack(lambda block, x: checkpoint(block, x, use_reentrant=True)),
    "checkpointed": lambda: Stack(lambda block, x: checkpoint(block, x, use_reentrant=False)),
    "compiled": lambda: compiled(Stack()),
    "parallel": lambda: nn.DataParallel(Stack()),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", WRAPPED)
def test_compiled_and_checkpointed_models_are_the_plain_one(kind, training):
    model, options = WRAPPED[kind]().train(training), {"layers": "blocks.*.0", "against": -X}
    found, plain = (rjax.trace(each, X, k=2, **options) for each in (model, Stack().eval()))
    assert_allclose(figures(found), figures(plain), atol=1e-5)
    for name, layer in plain.layers.items():
        assert_allclose(found.layers[name].causal.tau, layer.causal.tau, atol=1e-5)
        assert_allclose(found.contrasts[name], plain.contrasts[name], atol=1e-5)
    assert all(module.training == training for module in model.modules())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_transformers_own_checkpointing_changes_nothing():
    plain, model = tiny("llama"), tiny("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    found, right = (rjax.contrast(each, *texts()) for each in (model, plain))
    assert str(found) == str(right)


def test_a_model_that_is_random_in_evaluation_mode_is_refused():
    model = Stack(lambda block, x: block(x) + torch.randn_like(x))
    with pytest.raises(ValueError, match="random in evaluation mode"):
        rjax.trace(model, X)


def test_a_loud_first_token_is_swapped_all_the_same():
    model, (inputs, against) = tiny("llama"), texts()
    against["input_ids"] = np.c_[inputs["input_ids"][::-1, :1], inputs["input_ids"][:, 1:]]
    loudness = torch.tensor([100.0] + [1] * 8)[:, None]
    model.model.embed_tokens.register_forward_hook(lambda _, args, h: h * loudness[: h.shape[1]])
    found = rjax.trace(model, inputs, against=against, layers="embed_tokens", k=2)
    assert found.settings["loud_start"]
    assert found.contrasts["model.embed_tokens"].swapped == pytest.approx(1, abs=1e-4)
    assert found.layers["model.embed_tokens"].used == pytest.approx(1, abs=1e-4)


def test_a_block_and_its_head_are_captured_together():
    model, block = tiny("llama"), "model.layers.0"
    found = rjax.models.capture(model, **texts()[0], layers=[block, f"{block}.self_attn.heads.*"])
    assert [each.shape[-1] for each in found.values()] == [WIDTH, *[WIDTH // 3] * 3]
