import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from rjax.cli.main import app
from tests.browser import opened


def demo(folder, *arguments):
    """With XLA's optimiser on, as users run it: training is too slow without."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    installed = os.environ.get("RJAX_COMMAND")
    program = [installed] if installed else [sys.executable, "-m", "rjax"]
    command = [*program, "demo", *arguments, "--out", folder]
    output = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    return output.stdout, json.loads((folder / "routing.json").read_text())


def assert_page_shows(folder, figures, text):
    with opened(folder / "report.html") as page:
        assert page.events == [(folder / "report.html").as_uri()]
        for name in figures:
            assert page.locator(f"img.{name}").first.evaluate("image => image.naturalWidth") > 0
        assert text in page.locator(".headline").inner_text()


@pytest.mark.slow
def test_the_grokked_network_routes_each_frequency_to_itself(tmp_path):
    printed, document = demo(tmp_path)
    found = document["findings"]
    trained, untrained = found["networks"]["trained"], found["networks"]["untrained"]
    assert found["training"]["test_accuracy"][-1] == 1
    assert trained["same_frequency_share"] >= 0.85
    assert untrained["same_frequency_share"] <= 0.30
    keys = np.array(found["key_frequencies"]) - 1
    assert np.array(trained["polygons"])[keys].mean() > 0.95
    assert max(untrained["polygons"]) < 0.1
    assert [layer["warnings"] for layer in document["layers"]] == [[], []]

    assert f"{trained['same_frequency_share']:.3f}" in printed
    assert_page_shows(tmp_path, ["polygons", "blocks"], f"{trained['same_frequency_share']:.0%}")


@pytest.mark.slow
def test_the_transformer_holds_the_beliefs_of_mess3_beyond_its_controls(tmp_path):
    _, document = demo(tmp_path, "mess3")
    training, probes = document["findings"]["training"], document["findings"]["probes"]
    assert abs(np.mean(training["loss"][-5:]) - training["optimum"]) < 0.01
    controls = [probes[name][-1] for name in ("untrained", "decoy", "shuffled")]
    assert probes["r2"][-1] > 0.98 > max(*controls, probes["ngram"])
    assert probes["beyond"]["next_token"][-1] is None
    assert_page_shows(tmp_path, ["fractals", "controls", "flow"], f"{probes['r2'][-1]:.3f}")


def test_a_bad_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path / "file")])
    assert result.exit_code == 1
    assert "not a folder" in result.output
    assert "Training" not in result.output
