"""Each study's quick setting, run as its command, against what is known without it."""

import json

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rjax
from analysis import circuits
from analysis.findings import study

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.fixture
def invoke(out):
    def invoke(name, *arguments):
        return CliRunner().invoke(study(name).app, ["--quick", "--out", str(out), *arguments])

    return invoke


@pytest.fixture
def quick(invoke, out):
    def quick(name, *arguments):
        result = invoke(name, *arguments)
        assert result.exit_code == 0, (result.output, result.exception)
        assert json.loads((out / f"{name}.json").read_bytes())["warnings"] == []
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        results = study(name).load(out)
        assert all(claim.text in result.output for claim in study(name).claims(results))
        return results

    return quick


def assert_controlled(probes):
    assert np.abs(probes["shuffled"]).max() < 0.15
    assert all(np.isfinite(probes[name]).all() for name in ("r2", "untrained", "decoy", "ngram"))


def test_linear_systems(quick):
    found = quick("linear_systems")
    assert [set(found[name]["rank"]) for name in ("wide", "narrow")] == [{5}, {4}]
    for name in ("wide", "narrow", "rotated"):
        assert_allclose(found[name]["cosines"], 1, atol=1e-3)
        assert max(found[name][field].max() for field in ("strength_error", "d_io")) < 1e-3
    assert found["other"]["d_io"].min() > 0.1


def test_two_mlps(quick):
    found = quick("two_mlps")
    for name in ("wide", "narrow"):
        assert found["trained"][name]["unexplained"] < 0.5 < found["untrained"][name]["unexplained"]
        assert found["trained"][name]["held_out"][0, 0] > 0.9


def test_transducers(quick):
    found = quick("transducers")
    two_pass = found["two_pass"]
    assert_allclose(two_pass["decoder"][:, [0, 6]], [[3.46, 6]] * 3, atol=0.1)
    assert_allclose(two_pass["encoder"][:, [6, 12]], [[6, 3.46]] * 3, atol=0.1)
    assert found["to_copy"].max() < 1e-3 < 0.1 < found["distance"].min()


def test_two_state(quick):
    found = quick("two_state")
    by_window = found["by_window"]
    assert_allclose([by_window["exact"][0, 0], by_window["closed_form"][0]], 0.5696, atol=1e-4)
    assert_allclose(by_window["sampled"], 0.5696, atol=0.05)
    assert_allclose(by_window["shuffled"], 0, atol=0.05)
    assert_allclose(found["slices"]["R"], [0.8, 0.64], atol=1e-4)


def test_depth(quick):
    found = quick("depth")
    assert max(each["share_of_bound"].max() for each in found.values()) <= 1
    assert_allclose(found["normalized"]["sigma"], found["trained"]["sigma"], atol=1e-3)


def test_estimation(quick):
    found = quick("estimation")
    # A sample correlation's deviation is (1 − ρ²)/√N.
    assert_allclose(found["sigma"] * np.sqrt(found["sizes"]), 1 - 0.6**2, rtol=0.35)
    assert (np.diff(found["rbf"]) < 0).all()
    assert (found["entry"] < found["two_sided"]).all()


def test_beliefs_and_the_ehmm_for_the_same_networks(quick):
    found = quick("beliefs")["mess3"]
    assert_controlled(found["probes"])
    assert found["probes"]["next_token"] > 0.999  # it is a linear image of the belief
    assert 0 < found["excess_loss"] < 0.05
    at_once = found["swaps"]["position"]
    assert at_once["score"][0, 0] > 0.75 > at_once["untrained"][0, 0]

    learned = quick("mess3_ehmm")
    assert_controlled(learned["probes"])
    assert learned["probes"]["excess_loss"] == found["excess_loss"]
    assert 0 < learned["kl"][1] < learned["markov_kl"][0] < learned["kl"][0]


def test_unsynchronized(quick):
    found = quick("unsynchronized")
    # The last tokens fix their sum, but not the phase.
    assert found["rrmod"]["sum"]["ngram"] > 0.5 > found["rrmod"]["phase"]["ngram"]
    for name in ("rrmod", "srrmod"):
        assert_controlled(found[name]["vector"])
        assert 0 < found[name]["excess_loss"] < np.log(3)


def test_ehmm(quick):
    found = quick("ehmm")
    assert_controlled(found["random"])
    for name in ("srrmod", "rrmod"):
        held = found[name]["trained"]
        assert_allclose(held["simplex"], held["polygons"].mean(1), atol=1e-3)
        assert (
            found[name]["swaps"]["used"].shape == found[name]["swaps"]["accuracy"].shape == (1, 3)
        )


def test_grokking_and_its_routing_term(quick):
    found = quick("grokking")["over_time"]["0"]
    assert found["train_accuracy"][-1] == 1
    assert (found["shuffled"] < found["routed"]).all()

    by_term = quick("routing_loss")
    plain, penalized = (by_term[name]["routed"][0] for name in by_term)
    assert plain[0] == penalized[0] == found["routed"][0]
    assert plain[-1] != penalized[-1]


def test_the_hidden_state_stands_in_for_a_delta_kernel_on_the_pairs():
    config = study("grokking").quick
    task, model = config.task(), config.build(nnx.Rngs(0))
    hidden, logits = task.capture(model, [circuits.HIDDEN, "logits"]).values()
    logits -= logits.mean(1, keepdims=True)
    kernels = rjax.Delta(), rjax.Linear(), rjax.Linear()
    routing = rjax.route(task.pairs, hidden, logits, k=(config.mlp_width, 8), kernel=kernels)
    expected = rjax.stats.frequency_blocks(routing, task.pairs, logits).trace()
    assert_allclose(
        circuits.circuit(task, model, np.ones(3, bool), 0)["routed"], expected, atol=2e-3
    )


def test_gpt2(quick):
    pytest.importorskip("torch")
    found = quick("gpt2")
    ranked, patched = (own[0] for own in found["heads"].values())
    assert np.corrcoef(ranked, patched)[0, 1] > 0.95
    assert found["swaps"]["repeated"]["pca"] < 0.2 < found["swaps"]["repeated"]["closed"]
    assert found["swaps"]["repeated"]["scores"][0, 1] < 0.2


def test_gpt2_circuits(quick):
    pytest.importorskip("torch")
    indirect, greater = quick("gpt2_circuits").values()
    assert indirect["edges"] < 324
    assert indirect["found"]["S-inhibition"] >= 3
    assert_allclose(indirect["carried"]["S-inhibition"]["position"], indirect["patched"], atol=0.2)
    assert greater["found"]["MLPs"] >= 3


def test_small_circuits(quick):
    found = quick("small_circuits")
    for name in ("mess3", "sums"):
        routes = found[name]["routes"]
        assert_allclose(sum(routes[n]["score"] for n in routes if "input" in n), 1, atol=0.15)
    assert abs(found["sums"]["routes"]["input → values"]["a + b"]) < 0.1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("beliefs", ["--processes", "even"], "processes must be among mess3, rrxor"),
        ("routing_loss", ["--terms", "other"], "terms must be among"),
        ("transducers", ["--seeds", "1", "--seeds", "1"], "seeds must be different"),
        ("two_state", ["--lags", "1"], "two different lags"),
        ("estimation", ["--gaps", "0.2"], "two sizes and two gaps"),
    ],
)
def test_bad_options(invoke, tmp_path, name, arguments, message):
    result = invoke(name, *arguments, "--out", str(tmp_path))
    assert (result.exit_code, message in result.output) == (1, True)
