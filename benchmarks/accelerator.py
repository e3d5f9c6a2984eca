"""Speed and accuracy on a GPU or TPU: python -m benchmarks.accelerator [--small] [routing llamas]

`--small` shrinks the jobs, to try the script on a CPU. `llamas` needs ".[hf]", and no download.
"""

import functools
import sys

import jax
import numpy as np

import rjax
from benchmarks.job import Network, network, require_agreement, spectra
from benchmarks.timing import describe_machine, matmul_rate, race, seconds
from rjax.numerics.devices import share_gpu

# The width, that of the MLP, the blocks, the tokens, and the seconds to aim at.
_LLAMAS = (2048, 8192, 16, 131_072, 30), (4096, 14_336, 32, 8192, 120)
_SMALL_LLAMAS = ((128, 256, 2, 2048, None),)
_LENGTH = 128


def measure(job: Network, method: rjax.Exact | rjax.Nystrom, rate: float) -> None:
    """Times rows that are already on the device, and checks them against float64."""
    route = functools.partial(job._replace(views=jax.device_put(job.views)).route, method=method)
    timing = race(f"{method}, N={len(job.views[0]):,}", {"rjax": route})["rjax"]
    print(f"  compiled in {timing.first - timing.median:.1f} s")
    if isinstance(method, rjax.Nystrom):
        print(f"  {job.operations(method=method) / timing.median / rate:.0%} of the product rate")
    found = spectra(route())
    has_float64 = jax.default_backend() != "tpu"
    with jax.enable_x64(), jax.default_device(None if has_float64 else "cpu"):
        wide = job._replace(views=tuple(view.astype(np.float64) for view in job.views))
        require_agreement(found, spectra(wide.route(method=method)), 1e-4)


def routing(small: bool) -> None:
    if jax.default_backend() == "cpu" and not small:
        raise SystemExit(
            "JAX sees no accelerator: install rjax[cuda] or rjax[tpu], or pass --small"
        )
    rate = matmul_rate(1024 if small else 8192)
    print(f"float32 products run at {rate / 1e12:.2f} TFLOP/s")
    measure(network(1024 if small else 8192), rjax.Exact(), rate)
    measure(network(2**14 if small else 2**20), rjax.Nystrom(2048), rate)


def llamas(small: bool) -> None:
    """Time default traces in bfloat16, of the shapes of Llama 3.2 1B and Llama 3 8B."""
    import torch
    import transformers

    if not (torch.cuda.is_available() or small):
        raise SystemExit("PyTorch sees no GPU; pass --small to try the script")
    device, words = "cuda" if torch.cuda.is_available() else "cpu", 512 if small else 128_256
    for width, inner, depth, tokens, target in _SMALL_LLAMAS if small else _LLAMAS:
        config = transformers.AutoConfig.for_model(
            "llama",
            vocab_size=words,
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=depth,
            num_attention_heads=32,
            num_key_value_heads=8,
            tie_word_embeddings=width < 4096,
        )
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = np.random.default_rng(0).integers(words, size=(tokens // _LENGTH, _LENGTH))
        taken = seconds(functools.partial(rjax.trace, model, ids))
        print(
            f"a Llama of {model.num_parameters():,} parameters, {tokens:,} tokens, on {device}: "
            f"{taken:.0f} s" + f", against a target of {target} s" * (not small)
        )
        if device == "cuda":
            print(f"  at most {torch.cuda.max_memory_allocated() / 1e9:.0f} GB")
        del model


if __name__ == "__main__":
    share_gpu()
    describe_machine("jax")
    for row in (routing, llamas):
        if row.__name__ in sys.argv or not {*sys.argv[1:]} - {"--small"}:
            row("--small" in sys.argv)
