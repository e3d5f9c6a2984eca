import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from scipy.stats import entropy
from tokenizers import Tokenizer

from analysis.gpt2.model import GPT2, locate
from analysis.gpt2.views import Observer, read_views
from tests.analysis.tiny_gpt2 import write_tiny_gpt2


@pytest.mark.slow
def test_the_published_weights_continue_a_sequence():
    source = "openai-community/gpt2"
    tokenizer = Tokenizer.from_file(str(locate(source, "tokenizer.json")))
    tokens = np.array(tokenizer.encode("Monday, Tuesday, Wednesday, Thursday,").ids)
    logits = nnx.jit(lambda model: model.logits(model(tokens)[-1]))(GPT2.pretrained(source))
    assert tokenizer.decode([int(logits.argmax())]) == " Friday"


def test_the_observables_are_those_of_the_full_logits(tmp_path):
    write_tiny_gpt2(tmp_path)
    model, tokens = GPT2.pretrained(str(tmp_path)), np.arange(18).reshape(2, 9)
    views = read_views(Observer(model, 7), tokens, ("wte", "h.0", "h.1", "h.1.added"))
    logits = np.reshape(jax.jit(lambda t: model.logits(model(t)))(tokens)[:, 1:], (16, -1))
    logits = logits - logits.mean(1, keepdims=True)
    assert_allclose(views.ys["logits"] @ views.ys["logits"].T, logits @ logits.T, atol=1e-3)
    assert_allclose(views.ys["entropy"], entropy(softmax(logits, 1), axis=1), atol=1e-5)
    assert_allclose(views.ys["token"], logits[:, 7], atol=1e-5)
    assert_allclose(views.hs["h.1.added"], views.hs["h.1"] - views.hs["h.0"], atol=1e-5)


def test_a_missing_tensor_is_named(tmp_path):
    write_tiny_gpt2(tmp_path)
    tensors = load_file(file := tmp_path / "model.safetensors")
    del tensors["h.1.ln_2.bias"]
    save_file(tensors, file)
    with pytest.raises(ValueError, match=r"no tensor h\.1\.ln_2\.bias"):
        GPT2.pretrained(str(tmp_path))
