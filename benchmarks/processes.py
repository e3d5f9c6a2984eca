"""Sampling and filtering beside hmmlearn and Dynamax, in one run: python -m benchmarks.processes"""

import multiprocessing
import resource
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from benchmarks.timing import describe_machine, seconds
from rjax import processes

SEQUENCES, LENGTH, ROUNDS = 1024, 1024, 5


def sample_and_filter(process: processes.HMM, length: int) -> Callable[[Array], Any]:
    def one(process: processes.HMM, key: Array) -> tuple[Array, Array, Array]:
        tokens = process.sample(key, length)
        trace = process.filter(tokens)
        return tokens, trace.vectors, trace.log_prob

    batch = jax.jit(jax.vmap(one, (None, 0)))
    return lambda keys: batch(process, keys)


def peer_jobs(mess3: processes.HMM, keys: Array) -> dict[str, Callable[[], Any]]:
    """Each draws its own sequences and filters them. Both are first checked against rjax."""
    from dynamax.hidden_markov_model import CategoricalHMM  # pyright: ignore[reportMissingImports]
    from hmmlearn import hmm

    moves = mess3.transitions.sum(0)
    emissions = (mess3.transitions[:, 0] / moves[0]).T
    tokens = mess3.sample(keys[0], LENGTH)

    learner = hmm.CategoricalHMM(3, n_features=3, implementation="scaling", random_state=0)
    learner.startprob_, learner.transmat_, learner.emissionprob_ = mess3.start, moves, emissions
    log_prob = learner.score(np.asarray(tokens)[:, None])
    np.testing.assert_allclose(mess3.log_prob(tokens), log_prob, rtol=1e-5)

    def hmmlearn_job() -> Any:
        drawn = np.vstack([learner.sample(LENGTH)[0] for _ in keys])
        return learner.score(drawn, [LENGTH] * len(keys))  # the forward pass alone

    model: Any = CategoricalHMM(3, 1, 3)
    parts = jax.tree.map(jax.numpy.asarray, (mess3.start, moves, emissions[:, None]))
    params, _ = model.initialize(
        initial_probs=parts[0], transition_matrix=parts[1], emission_probs=parts[2]
    )
    filtered = model.filter(params, tokens[:, None]).filtered_probs
    np.testing.assert_allclose(mess3.beliefs(tokens)[1:], filtered, atol=1e-5)

    def one(params: Any, key: Array) -> Any:
        drawn = model.sample(params, key, LENGTH)[1]
        posterior = model.filter(params, drawn)
        return drawn, posterior.filtered_probs, posterior.marginal_loglik

    batch = jax.jit(jax.vmap(one, (None, 0)))
    return {"Dynamax": lambda: batch(params, keys), "hmmlearn": hmmlearn_job}


def compare_on_mess3() -> None:
    mess3, keys = processes.mess3(), jax.random.split(jax.random.key(0), SEQUENCES)
    ours = sample_and_filter(mess3, LENGTH)
    jobs = {"rjax": lambda: ours(keys)} | peer_jobs(mess3, keys)
    first = {name: seconds(job) for name, job in jobs.items()}
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(ROUNDS)]
    typical = {name: statistics.median(r[name] for r in rounds) for name in jobs}
    print(f"\nMess3: sample and filter {SEQUENCES:,} sequences of {LENGTH:,} tokens")
    for name, median in typical.items():
        times = [r[name] for r in rounds]
        print(
            f"  {name:10}{median:8.3f} s  ({min(times):.3f} to {max(times):.3f})"
            f"  first call {first[name]:5.1f} s  {median / typical['rjax']:6.1f}x rjax's time"
        )


def rrmod_alone() -> tuple[float, float]:
    """The time, and the peak memory in bytes of the whole process, Python and JAX included."""
    job = sample_and_filter(processes.rrmod(113, synchronized=False), 64)
    keys = jax.random.split(jax.random.key(0), SEQUENCES)
    times = [seconds(lambda: job(keys)) for _ in range(1 + ROUNDS)][1:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(times), peak * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    describe_machine("jax", "hmmlearn", "dynamax")
    # First and in a process of its own, so that nothing else counts toward its peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        time, peak = pool.submit(rrmod_alone).result()
    print(f"\nRRMod, p=113, unsynchronised: sample and filter {SEQUENCES:,} sequences of 64 tokens")
    print(f"  rjax      {time:8.3f} s  peak memory {peak / 1e9:.2f} GB")
    compare_on_mess3()


if __name__ == "__main__":
    main()
