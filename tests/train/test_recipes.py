import dataclasses

import numpy as np
import pytest
from flax import nnx
from typer.testing import CliRunner

from rjax import processes
from train import ehmm, hmm, modular_addition, routed_addition, two_mlps

pytestmark = pytest.mark.slow


def invoke(recipe, out, *arguments):
    return CliRunner().invoke(recipe.app, ["--quick", "--out", str(out), *map(str, arguments)])


def finished(recipe, out, *arguments):
    result = invoke(recipe, out, *arguments)
    assert result.exit_code == 0, result.output
    return recipe.load(out)


def test_modular_addition_fits_and_can_be_extended(tmp_path):
    config, run = finished(modular_addition, tmp_path, "--seeds", 1, "--seeds", 2)
    assert (config.p, config.seeds, config.steps) == (7, (1, 2), 200)
    assert (run.history["train_accuracy"][:, -1] == 1).all()
    task = config.task()
    right = task.capture(run.at(seed=2), ["logits"])["logits"].argmax(1) == task.sums
    assert right[task.train_rows].all()
    assert right[task.test_rows].mean() == pytest.approx(run.history["test_accuracy"][1, -1])

    _, longer = finished(modular_addition, tmp_path, "--seeds", 1, "--seeds", 2, "--steps", 300)
    assert longer.checkpoints == [0, 200, 300]
    assert (
        "with p 7, not 5"
        in invoke(modular_addition, tmp_path, "--seeds", 1, "--seeds", 2, "--p", 5).output
    )


def test_the_routing_terms_are_those_of_the_definition():
    config = routed_addition.QUICK
    task, model = config.task(), config.build(nnx.Rngs(0))
    h = task.capture(model, [routed_addition.HIDDEN])[routed_addition.HIDDEN][task.train_rows]
    x, y = (np.eye(7)[v[task.train_rows]].reshape(len(h), -1) for v in (task.pairs, task.sums))

    def smoother(view):
        gram = (centered := np.float64(view) - np.mean(view, 0)) @ centered.T
        return gram @ np.linalg.inv(gram + config.ridge * gram.trace() * np.eye(len(gram)))

    px, ph, py = map(smoother, (x, h, y))
    expected = {
        "decoder": -np.sort(np.linalg.eigvals(ph @ py).real)[-config.modes :].mean(),
        "paths": np.trace(px @ ph @ py @ ph) / 7,
    }
    for term, value in expected.items():
        found = dataclasses.replace(config, term=term, weight=2).penalty()(model)
        assert found == pytest.approx(2 * value, abs=1e-4)


def test_an_hmm_from_a_file(tmp_path):
    file = tmp_path / "process.npz"
    np.savez(file, transitions=processes.golden_mean(0.2).transitions)
    _, run = finished(hmm, tmp_path / "run", "--process", file)
    assert run.history["loss"][0, -1] == pytest.approx(run.optimum, abs=0.02)
    np.savez(file, transitions=processes.golden_mean(0.3).transitions)
    assert (
        "holds a run with process_fingerprint"
        in invoke(hmm, tmp_path / "run", "--process", file).output
    )


def test_an_ehmm_by_name(tmp_path):
    options = "--model", "gru", "--normalization", "global", "--parameters", '{"seed": 3}'
    config, run = finished(ehmm, tmp_path, *options)
    assert config.ehmm().dimension == 7
    assert run.optimum - 0.02 < run.history["loss"][0, -1] < run.history["loss"][0, 0] < np.log(3)


def test_the_two_mlps(tmp_path):
    _, runs = finished(two_mlps, tmp_path)
    assert [run.model.logits.in_features for run in runs.values()] == [32, 8]
    assert all(run.history["loss"][0, -1] < 0.25 for run in runs.values())  # y has variance 0.6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--process", "mess4"], "nor one of mess3"),
        (["--process", "absent.npz"], "does not exist"),
        (["--parameters", '{"beta": 1}'], "unexpected keyword argument 'beta'"),
        (["--parameters", "{x"], "must be a JSON object"),
        (["--parameters", '{"x": 2}'], "x must be finite, from 0 to 0.5"),
        (["--steps", 0], "steps must be"),
    ],
)
def test_bad_options_are_one_line_and_leave_nothing(tmp_path, arguments, message):
    result = invoke(hmm, tmp_path / "run", *arguments)
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "run").exists()
