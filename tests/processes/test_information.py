import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rjax import processes
from rjax.processes import base, information
from tests.processes import brute

L3 = np.log2(3)


@pytest.mark.parametrize(
    ("name", "answers", "beliefs"),
    [
        ("golden_mean", (2 / 3, L3 - 2 / 3, L3 - 4 / 3), 3),
        ("even", (2 / 3, L3 - 2 / 3, L3 - 2 / 3), 4),
        ("z1r", (1 / 3, L3, L3), 7),
        ("rrxor", (2 / 3, L3 + 2 / 3, L3 + 2 / 3), 36),
        ("sns", (0.677867, 2.711469, 0.147232), None),
    ],
)
def test_known_answers(name, answers, beliefs):
    p = getattr(processes, name)()
    found = p.entropy_rate(), p.statistical_complexity(), p.excess_entropy()
    assert_allclose([float(estimate) for estimate in found], answers, atol=1e-6)
    assert max(estimate.error for estimate in found) < 1e-6
    if beliefs is None:
        with pytest.raises(ValueError, match="do not end"):
            p.mixed_states()
    else:
        assert len(p.mixed_states().beliefs) == beliefs
        narrow = processes.HMM(p.transitions.astype(np.float32))
        assert len(narrow.mixed_states().beliefs) == beliefs


@pytest.mark.parametrize("p", [3, 7, 12])
def test_unsynchronised_rrmod(p):
    process = processes.rrmod(p, synchronized=False)
    states = process.mixed_states()
    assert len(states.beliefs) == (p + 1) * (5 * p + 2)
    assert len(np.unique(states.next_token.round(10), axis=0)) == 6 * p + 1
    assert_allclose(process.entropy_rate().value, 2 / 3 * np.log2(p))
    assert_allclose(processes.rrmod(p).stationary, process.start)


def test_mixed_states_are_the_beliefs_that_words_lead_to():
    p, word, row = processes.mess3(), [2, 0, 0, 1], 0
    states = p.mixed_states(depth=4)
    assert (len(states.beliefs), states.complete) == (1 + 3 + 9 + 27 + 81, False)
    for symbol in word:
        row = states.successors[row, symbol]
    belief = brute.vector(p.transitions, p.start, word)
    assert_allclose(states.beliefs[row], belief / belief.sum())
    with pytest.raises(ValueError, match="limit is 50"):
        p.mixed_states(depth=4, limit=50)
    with pytest.raises(ValueError, match="cannot run under jit"):
        jax.jit(lambda p: p.mixed_states())(p)


def test_states_that_predict_alike_are_one_causal_state():
    last_symbol_of_a_coin = processes.HMM([[[0.5, 0], [0.5, 0]], [[0, 0.5], [0, 0.5]]])
    assert len(last_symbol_of_a_coin.mixed_states().beliefs) == 3
    assert last_symbol_of_a_coin.statistical_complexity().value == 0


@pytest.mark.parametrize("flip", [0.48, 0.4999])
def test_a_fractal_that_closes_by_rounding_has_no_finite_complexity(flip):
    p = processes.two_state(flip)
    assert p.mixed_states().complete
    assert p.statistical_complexity().value == np.inf


@pytest.mark.parametrize(("name", "nats"), [("mess3", 0.803518), ("rrxor", 0.586501)])
def test_the_optimal_loss_of_a_ten_token_window(name, nats):
    p = getattr(processes, name)()
    for loss in (p.optimal_loss(10), jax.jit(lambda p: p.optimal_loss(10))(p)):
        assert_allclose(np.asarray(loss.value)[1:].mean(), nats, atol=1e-6)
        assert not np.asarray(loss.error).any()


def test_beyond_the_listed_words_the_optimal_loss_is_sampled_with_an_honest_error(monkeypatch):
    monkeypatch.setattr(base, "_QUICK_PREFIXES", 2**3)
    p = processes.even(0.3)
    exact, sampled = p.optimal_loss(10).value, jax.jit(lambda p: p.optimal_loss(10))(p)
    sampled = jax.device_get(sampled)
    assert (sampled.error[4:] > 0).all()
    assert (np.abs(sampled.value - exact) < 4 * sampled.error + 1e-6).all()


def test_the_error_of_an_entropy_rate_covers_a_long_sample(monkeypatch):
    monkeypatch.setattr(information, "MOST_BELIEFS", 5000)  # so that the error is not negligible
    moves = np.random.default_rng(0).dirichlet(np.full(30 * 5, 0.3), 5)
    for p in (processes.HMM(moves.reshape(5, 30, 5).swapaxes(0, 1)), processes.bloch_walk()):
        rate = p.entropy_rate()
        bits = -np.asarray(p.filter(p.sample(jax.random.key(0), 100_000)).log_probs) / np.log(2)
        noise = bits.reshape(100, -1).mean(1).std() / 10
        assert abs(bits.mean() - rate.value) < rate.error + 4 * noise


@pytest.mark.parametrize("stays", [(0.3, 0.7), (0.99, 0.01)])
def test_causal_states_that_converge_fast_are_still_counted(stays):
    p = processes.sns(*stays)
    # The causal state is the number of 0s since the last 1.
    runs = np.array([np.linalg.matrix_power(p.transitions[0], n)[0].sum() for n in range(3000)])
    wanted = brute.block_entropy(runs / runs.sum()) / np.log(2)
    assert_allclose(p.statistical_complexity().value, wanted, atol=1e-8)


def test_the_complexity_of_processes_that_forget_slowly():
    assert_allclose(processes.even(1e-5).statistical_complexity().value, 1, atol=1e-6)
    assert_allclose(processes.two_state(flip=0).statistical_complexity().value, 1, atol=1e-3)
    assert processes.sns(0.999, 0.999).statistical_complexity().error == np.inf


@jax.jit
def traced_measures(matrices, start, direction):
    """The entropy rate and the excess entropy of a two-state HMM, and their slopes."""

    def measure(step):
        p = processes.HMM(matrices + step * direction, start)
        found = p.entropy_rate(), p.excess_entropy()
        return jax.numpy.stack([estimate.value for estimate in found]), found

    slopes, found = jax.jacrev(measure, has_aux=True)(0.0)
    return *found, slopes


def traced(family, parameter):
    p = family(parameter)
    direction = (family(parameter + 1e-6).transitions - p.transitions) / 1e-6
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "_QUICK_PREFIXES", 2**8)  # shorter words leave more unseen
        return jax.device_get(traced_measures(p.transitions, p.start, direction))


def bit(chance):
    return brute.block_entropy(np.array([chance, 1 - chance])) / np.log(2)


def test_a_traced_entropy_rate_and_its_gradient():
    rate, _, slopes = traced(processes.golden_mean, 0.3)
    assert_allclose(rate.value, bit(0.3) / 1.7, rtol=1e-5)
    assert_allclose(slopes[0], np.log2(0.7 / 0.3) / 1.7 + bit(0.3) / 1.7**2, rtol=1e-5)


def test_a_traced_excess_entropy_admits_what_it_has_not_seen():
    for stay in (0.001, 0.01, 0.3, 0.5, 0.9):
        _, excess, slopes = traced(processes.even, stay)
        assert abs(excess.value - bit(1 / (2 - stay))) <= excess.error + 1e-5
        assert np.isnan(slopes[1]) == (stay < 0.9)
    assert_allclose(slopes[1], np.log2(0.1) / 1.1**2, rtol=1e-2)


@pytest.mark.parametrize("moves", [np.eye(2), np.eye(2)[::-1]])
@pytest.mark.parametrize(("second", "excess"), [(0.45, 1), (0.4, 0)])
def test_traced_coins_that_are_picked_once_or_take_turns(moves, second, excess):
    def coins(first):
        emissions = [[first, 1 - first], [second, 1 - second]]
        return processes.HMM.from_emissions(moves, emissions, [0.5, 0.5])

    rate, found, _ = traced(coins, 0.4)
    assert_allclose([rate.value, found.value], [(bit(0.4) + bit(second)) / 2, excess], atol=1e-5)
