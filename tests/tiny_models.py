"""Hugging Face models of several architectures, tiny and random, with a tokenizer of 40 words."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<end>", "good", "bad", *(f"w{number}" for number in range(36))]
_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT |= {"intermediate_size": 24, "max_position_embeddings": 16, "initializer_range": 0.3}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "initializer_range": 0.3}
_GPT2 |= {"bos_token_id": 1, "eos_token_id": 1}
KINDS = {
    "GPT2LMHeadModel": _GPT2,
    "LlamaForCausalLM": _BERT | {"num_key_value_heads": 1},
    "RobertaForMaskedLM": _BERT,
    "BertForSequenceClassification": _BERT | {"id2label": {0: "NO", 1: "YES"}},
    "GPT2ForSequenceClassification": _GPT2,
}


_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
OTHERS = {"BertModel": _BERT, "T5ForConditionalGeneration": _T5 | {"decoder_start_token_id": 0}}


def tiny(kind):
    torch.manual_seed(0)
    made = getattr(transformers, kind)
    return made(made.config_class(vocab_size=len(WORDS), **(KINDS | OTHERS)[kind]))


def saved(kind, folder):
    """The tokenizer has no token for padding."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "eos_token": "<end>"}
    special |= {"mask_token": "w35"} if "Masked" in kind else {}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    tiny(kind).save_pretrained(folder)
    return str(folder)


def texts(count, longest=10):
    """Rows of a text that starts with its mood, that mood, and the text with the other one."""
    rng = np.random.default_rng(0)
    for mood in rng.integers(2, size=count):
        rest = " ".join(rng.choice(WORDS[4:], rng.integers(3, longest)))
        yield f"{WORDS[2 + mood]} {rest}", WORDS[2 + mood], f"{WORDS[3 - mood]} {rest}"
