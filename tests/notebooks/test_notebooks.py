"""Each tutorial runs, and what its prose says is true of its variables."""

import json
import os
import re
import runpy
from pathlib import Path

import jupytext
import numpy as np
import pytest
from matplotlib import pyplot
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from rjax.inputs.arguments import as_numbers

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture
def torch():
    if os.environ.get("CI"):
        return __import__("torch")
    return pytest.importorskip("torch")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pyplot, "show", lambda: pyplot.close("all"))
    return lambda name: runpy.run_path(str(NOTEBOOKS / f"{name}.py"))


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.py")), ids=lambda path: path.stem)
def test_it_is_a_notebook_of_public_names(path):
    cells = jupytext.read(path).cells
    assert cells[0].cell_type == "markdown"
    assert cells[0].source.startswith("# ")
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert "from rjax" not in code
    for name, inner in re.findall(r"\brjax\.(\w+)(?:\.(\w+))?", code):
        assert name in rjax.__all__
        assert not inner or inner in getattr(rjax, name).__all__


@pytest.mark.slow
def test_what_is_used(run):
    n = run("what_is_used")
    assert min(n["effects"].present.values()) > 0.97
    a, total, *others = n["effects"].used.values()
    assert max(others) < 0.02 < 0.8 < min(a, total)
    assert n["real"].used["hint"] < 0.02 < 0.5 < n["alone"].used["hint"]
    assert n["observed"].tau[0] < 0.1 < 0.8 < n["causal"].tau[1]
    assert n["causal"].tau[2] < 0.1
    assert (n["found"].verdict, n["found"].interchange.layer) == ("add first", "layers.1")


@pytest.mark.slow
def test_a_first_routing(run):
    n = run("first_routing")
    wiring = np.abs(n["found"].routing.R)
    assert min(wiring[1, 0], wiring[2, 1]) > 0.9
    assert wiring[0, :2].max() < 0.2
    assert np.array_equal(n["found"].significant(), [[True] * 3, [True, True, False]])
    assert n["meaning"].diagonal().min() > 0.95

    shuffled = n["shuffled"]
    np.testing.assert_allclose(shuffled.routing.sigma, 0.3, atol=0.05)
    assert np.abs(shuffled.encoder).max() < 0.1
    assert not np.any(shuffled.significant()[0])

    assert n["straight"].p_decoder[0] > 0.05
    assert n["curved"].decoder[0] > 0.9
    assert n["curved"].routing.coverage[0] < 0.05


@pytest.mark.slow
def test_sweeps_and_streams(run):
    """It follows the first tutorial, whose compiled programs it shares."""
    with pytest.warns(rjax.ConvergenceWarning, match="unlike its sample") as warned:
        n = run("sweeps_and_streams")
    assert len(warned) == 1
    sigma, tau = np.mean(n["grid"].sigma, -1), np.mean(n["grid"].tau, -1)
    assert np.all(np.diff(sigma[:, 1:], axis=0) < 0)
    assert np.all(np.diff(tau[:, 1:], axis=0) > 0)
    assert min(sigma[:, 0, 1].min(), tau[:, 0, 1].min()) > 0.95

    in_sample, held_out = np.asarray(n["in_sample"]), n["held_out"]
    np.testing.assert_allclose(in_sample[:, 0], held_out[:, 0], atol=0.07)
    assert np.all(np.diff(in_sample[:, 1]) < 0)
    assert np.all(np.diff(held_out[:, 1]) > 0)
    assert held_out[0, 1] <= np.sort(held_out, axis=None)[1]

    streamed, evidence = n["streamed"], np.mean(n["evidence"].decoder)
    assert evidence > held_out.max()
    assert abs(np.mean(streamed.tau) - evidence) < 0.03
    assert abs(streamed.approximation_error - 0.07) < 0.01
    assert [bool(n[name].converged) for name in ("streamed", "drifted", "mended")] == [1, 0, 1]


@pytest.mark.slow
def test_a_flax_model(run):
    n = run("flax_model")
    paths, errors = n["paths"], n["errors"]
    assert np.min(list(n["held"].values())) > 0.97
    assert min(paths["untrained"]) > 0.3
    assert paths["trained"][1] > paths["trained"][0]
    assert paths["penalised"][1] < 0.05
    assert errors["penalised"][1] < errors["trained"][1] / 2
    assert errors["penalised"][0] < 0.09 / 2

    ends = np.array([[1, -2], [1, 0], [1, 2], [-1, -2], [-1, 0], [-1, 2]], np.float32)
    slopes = np.diff(np.reshape(n["networks"]["penalised"](ends), (2, 3)))
    assert np.all(slopes[:, 0] * slopes[:, 1] < 0)


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_activations_from_pytorch(run):
    n = run("pytorch_activations")
    (held, used), (fresh, fresh_use) = (
        [np.array(list(own.values())) for own in (found.present, found.used)]
        for found in (n["effects"], n["control"])
    )
    assert held[:3].min() > 0.9
    assert np.delete(used, 2).max() < 0.05 < 0.7 < used[2]
    assert all(n["control"].present[f"{lag} back"].low > 0 for lag in range(3))
    assert (np.diff(fresh) < 0).all()
    assert fresh_use.argmax() == 0
    assert Path("echo.safetensors").is_file()


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_the_command_in_the_pytorch_tutorial(run):
    run("pytorch_activations")
    text = (NOTEBOOKS / "pytorch_activations.py").read_text(encoding="utf-8")
    command = re.search(r"```sh\n# rjax (.*?)# ```", text, re.DOTALL)[1]
    result = CliRunner().invoke(app, re.findall(r"[^\s#\\]+", command))
    assert result.exit_code == 0, result.output
    (layer,) = json.loads(Path("out/routing.json").read_text())["layers"]
    assert np.mean(layer["coverage"]) > 0.9


def test_a_tensor_in_a_graph_or_in_bfloat16_is_taken_by_value(torch):
    rows = torch.tensor([[1.0, 2.0], [0.5, 3e30]], requires_grad=True)
    for tensor in (rows, rows.bfloat16(), rows.mT):
        assert np.array_equal(as_numbers("h", tensor), tensor.detach().float().numpy())
    assert as_numbers("x", torch.tensor([2**40 + 1]))[0] == 2**40 + 1


@pytest.mark.slow
def test_belief_geometry(run):
    n = run("belief_geometry")
    probes = n["probes"]
    assert abs(n["final_loss"] - n["run"].optimum) < 0.01
    assert n["scores"] == pytest.approx({"trained": 0.99, "untrained": 0.96}, abs=0.01)
    assert probes.r2[0] > max(probes.untrained[0], probes.ngram)
    assert min(probes.untrained[0], probes.ngram) > 0.9
    assert abs(probes.shuffled[0]) < 0.01
    assert probes.decoy[0] > 0.8
    assert probes.next_token > 0.999
    assert n["beyond"] == pytest.approx((0.8, 0.4), abs=0.08)

    assert np.all(n["found"].significant()[0])
    for result in (n["found"], n["control"]):
        assert np.array_equal(result.significant()[1], [True, True, False, False])
    block = np.asarray(n["found"].routing.R)[:2, :2]
    np.testing.assert_allclose(block.T @ block, np.eye(2), atol=0.05)


@pytest.mark.usefixtures("torch")
@pytest.mark.slow
def test_from_a_circuit_to_a_steered_generation(run):
    n = run("circuit_to_steering")
    found, shares = n["found"], n["traced"].maps["gender"].shares
    into_blocks = sum(36 * (1 + 13 * block) + 13 * (block + 1) for block in range(6))
    assert len(found.kept) < 100 < len(found.edges) == into_blocks + 1 + 13 * 6
    assert abs(found.random[len(found.kept)]) < 0.01
    assert all(e.carries["gender"] > 0.9 > 0.1 > abs(e.carries["early"]) for e in found.kept[:5])
    assert shares.argmax(1)[[0, 1, -1]].tolist() == [1, 1, 6]
    pronouns = {label: text.split()[7] for label, text in n["written"].items()}
    assert pronouns == {"intact": "she", "male": "he", "control": "she"}
