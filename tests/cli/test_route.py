import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from rjax.io import atomic
from tests import systems

X, H, Y = systems.network(240)
ARRAYS = {"x": X.reshape(24, 10, 3), "h": H.reshape(24, 10, 6), "y": Y.reshape(24, 10, 2)}
NAMES = ["--x", "x", "--h", "h", "--y", "y"]
LINEAR = ["--kernel", "linear", "--k", "2", "--resamples", "0"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", **ARRAYS)


def run(*arguments, file="a.npz"):
    return CliRunner().invoke(
        app, ["route", file, "--out", "out", *arguments], catch_exceptions=False
    )


def document(result):
    assert result.exit_code == 0, result.output
    with open("out/routing.json") as file:
        return json.load(file, parse_constant=pytest.fail)


def test_the_defaults_are_those_of_validate():
    result = run(*NAMES)
    found = document(result)
    expected = rjax.validate(X, H, Y, groups=np.arange(240) // 10)
    (layer,) = found["layers"]
    assert (found["format"], found["settings"]["groups"], layer["name"]) == (1, 24, "h")
    for name in ("sigma", "R", "tau"):
        assert_allclose(layer[name], getattr(expected.routing, name), atol=1e-6)
    for name in ("encoder", "decoder", "p_encoder", "p_decoder"):
        assert_allclose(layer["held_out"][name], getattr(expected, name), atol=1e-6)
    rows = expected.fitted_rows
    ends = rjax.stats.intervals(expected.routing, X[rows], H[rows], Y[rows], groups=rows // 10)
    for name in ("sigma", "R", "tau", "principal_angles"):
        assert_allclose(layer["intervals"][name], getattr(ends, name), atol=1e-6)
    assert f"{expected.routing.sigma[0]:.3f}" in result.stdout
    assert "Routing h" in result.stderr


def test_formats_layers_and_flat_rows_agree(tmp_path):
    expected = document(run(*NAMES, *LINEAR))["layers"][0]["R"]
    safetensors.numpy.save_file(ARRAYS | {"[bold]h2": ARRAYS["h"] ** 3}, "a.safetensors")
    result = run(*NAMES, "--h", "[bold]h2", *LINEAR, file="a.safetensors")
    first, second = document(result)["layers"]
    rows = rjax.validate(
        X, H, Y, groups=np.arange(240) // 10, k=2, kernel=rjax.Linear()
    ).fitted_rows
    depth = rjax.calculus.depth(
        X[rows], [H[rows], H[rows] ** 3], Y[rows], k=2, kernel=rjax.Linear()
    )
    assert_allclose(document(result)["depth"]["rotation"], depth.rotation, atol=1e-4)
    assert_allclose(document(result)["depth"]["unwhitened"]["kappa"], depth.unwhitened.kappa, 1e-4)
    assert second["name"] == "[bold]h2"
    assert_allclose(first["R"], expected, atol=1e-4)  # several layers run as a sweep
    assert "[bold]h2" in result.stdout

    (tmp_path / "flat").mkdir()
    for name, array in {"x": X, "h": H, "y": Y, "doc": np.arange(240) // 10}.items():
        np.save(f"flat/{name}.npy", array)
    assert (
        document(run(*NAMES, *LINEAR, "--groups", "doc", file="flat"))["layers"][0]["R"] == expected
    )


def test_position_is_regressed_out_however_it_was_saved():
    position = np.arange(240) % 10
    np.savez("a.npz", **ARRAYS, saved=position.reshape(24, 10).astype(np.float16))
    options = {"groups": np.arange(240) // 10, "k": 2, "kernel": rjax.Linear()}
    expected = rjax.validate(X, H, Y, covariates=position, **options)
    for name in ("position", "saved"):
        found = document(run(*NAMES, *LINEAR, "--covariates", name))
        assert found["settings"]["covariates"] == {name: "10 categories"}
        assert_allclose(found["layers"][0]["held_out"]["encoder"], expected.encoder, atol=1e-6)


def test_a_length_with_many_values_enters_linearly():
    np.savez("a.npz", **ARRAYS, length=np.arange(240).reshape(24, 10))
    found = document(run(*NAMES, *LINEAR, "--covariates", "length"))
    assert found["settings"]["covariates"] == {"length": "linear"}


def test_text_under_a_delta_kernel_and_untestable_modes():
    np.savez("a.npz", **ARRAYS | {"x": np.arange(240).astype(str).reshape(24, 10)})
    (layer,) = document(
        run(
            *NAMES,
            "--kernel",
            "delta,linear,linear",
            "--standardize",
            "--k",
            "3,2",
            "--resamples",
            "0",
        )
    )["layers"]
    assert layer["held_out"]["encoder"] == [None] * 3
    assert any("Not testable: encoder modes 1 to 3" in warning for warning in layer["warnings"])


def assert_refused(result, *phrases):
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert line.startswith("error: ")
    assert all(phrase in line for phrase in phrases), line


@pytest.mark.parametrize(
    ("changes", "arguments", "phrases"),
    [
        ({}, ["--h", "block9"], ["no array 'block9'", "it has h, x, y"]),
        ({"y": ARRAYS["y"][:23]}, [], ["rows do not match", "(23, 10, 2)"]),
        ({"t": np.arange(24)}, ["--labels", "t"], ["t needs one value for each row"]),
        ({"h2": ARRAYS["h"] * np.nan}, ["--h", "h2"], ["h2 has NaN"]),
        ({"x": np.full((24, 10), "a")}, [], ["x holds text"]),
        ({"h": np.float32(1)}, [], ["need 4 rows"]),
        ({"t": np.arange(7)}, ["--covariates", "t"], ["t has shape (7,)", "for each sequence"]),
        ({"t": np.full(24, np.nan)}, ["--covariates", "t"], ["t has NaN"]),
        ({}, ["--resamples", "1"], ["--resamples takes"]),
        ({}, ["--k", "0"], ["--k takes"]),
        ({}, ["--kernel", "cubic"], ["--kernel takes", "rbf, linear"]),
        ({}, ["--ridge", "-1"], ["ridge", "not negative"]),
        ({}, ["--ridge", "0"], ["ridge 0 on x needs finite features"]),
        ({}, ["--kernel", "delta", "--method", "fourier"], ["Fourier cannot serve"]),
        ({}, ["--memory", "0.0001"], ["GB of memory"]),
        ({}, ["--out", "a.npz/inside"], ["a.npz is not a folder"]),
    ],
)
def test_bad_arrays_and_options_get_one_line(tmp_path, changes, arguments, phrases):
    np.savez("a.npz", **ARRAYS | changes)
    assert_refused(run(*NAMES, *arguments), *phrases)
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]


class Detonator:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("a.pt", "is a pickle"),
        ("a.pkl", "is a pickle"),
        ("pickled.npz", "another format"),
        ("pickled.safetensors", "another format"),
        ("cut.npz", "truncated"),
        ("cut.safetensors", "truncated"),
        ("a.csv", "is not a .npz"),
    ],
)
def test_bad_files_get_one_line(tmp_path, name, phrase):
    whole = safetensors.numpy.save(ARRAYS) if "safe" in name else (tmp_path / "a.npz").read_bytes()
    (tmp_path / name).write_bytes(whole[:-999] if "cut" in name else pickle.dumps(Detonator()))
    assert_refused(run(*NAMES, file=name), name, phrase)
    assert not (tmp_path / "out").exists()


def test_a_job_too_large_is_refused_from_the_headers_alone(tmp_path):
    (tmp_path / "big").mkdir()
    for name in "xhy":
        with open(f"big/{name}.npy", "wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (2_000_000, 2)}
            np.lib.format.write_array_header_1_0(file, header)
    assert_refused(run(*NAMES, "--method", "exact", file="big"), "GB of memory", "--method nystrom")


def test_a_failed_write_leaves_the_earlier_report(tmp_path, monkeypatch):
    document(run(*NAMES, *LINEAR))
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    outcomes = iter([None, OSError("No space left on device")])

    def fsync(descriptor):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(atomic.os, "fsync", fsync)
    assert run(*NAMES, *LINEAR, "--seed", "1").exit_code == 1
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_the_real_process_fails_without_a_traceback():
    command = [sys.executable, "-m", "rjax", "route", "missing.npz", *NAMES, "--out", "out"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "error: missing.npz does not exist\n")
