import json
import os
import pickle
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import rjax
from rjax.io import schema
from tests import systems
from tests.io import stored

X, H, Y = systems.network(60)
WORDS = np.int32(X > 0)
STORED = sorted(Path(__file__).parent.glob("format_*/every_kind/*.safetensors"))
FINDINGS = "trace", "trace_with_circuit", "effects", "verdict", "ranking"
NEW = systems.network(7, seed=1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "routing.safetensors"


@pytest.fixture(scope="module")
def routing():
    return rjax.route(X, H, Y, k=2, kernel=rjax.Linear(), ridge=0)


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": (rjax.Hamming(), rjax.Whitened(rjax.Matern(2.5)), rjax.Polynomial(3))},
        {
            "kernel": (rjax.Delta(), rjax.Standardized(rjax.RBF() + rjax.Linear()), rjax.Linear()),
            "method": rjax.Nystrom((8, 20, 8)),
            "ridge": (1e-2, rjax.Relative(1e-2), 0),
            "weights": np.arange(60) % 3,
        },
        {"kernel": (rjax.Delta(2), rjax.RBF(), rjax.RBF()), "method": rjax.Fourier(20)},
    ],
    ids=["exact", "nystrom", "fourier"],
)
def test_a_loaded_routing_scores_and_observes_as_the_original(path, options):
    h = np.asfortranarray(H.astype(jnp.bfloat16))
    original = rjax.route(WORDS, h, Y, k=2, **options)
    rjax.save(path, original)
    loaded = rjax.load(str(path))
    assert_identical(loaded, original)
    new = {"x": np.int32(NEW[0] > 0), "h": NEW[1], "y": NEW[2]}
    assert_identical(loaded.scores(**new), original.scores(**new))
    assert_allclose(rjax.observe(loaded, h, Y).R, original.R, atol=2e-3)


def test_every_kind_of_result_and_any_memory_order(path, routing):
    validation = rjax.validate(X, H, Y, k=2, kernel=rjax.Linear())
    fortran = jax.tree.map(lambda leaf: np.array(leaf, order="F"), routing)
    for result in (routing.summary, validation, rjax.cca(X, H, kernel=rjax.Linear()), fortran):
        rjax.save(path, result)
        assert_identical(rjax.load(path), result)


def gaussian(a, b, params):
    return jnp.exp(-jnp.sum((a - b) ** 2) / params[0])


class Params(NamedTuple):
    width: float


def test_a_users_function_is_handed_back_and_checked(path):
    kernels = (rjax.Kernel(gaussian, [4.0]), rjax.Kernel(jnp.dot) + rjax.RBF(), rjax.Linear())
    original = rjax.route(X, H, Y, k=2, kernel=kernels)
    rjax.save(path, original)
    for handed in (kernels, [gaussian, jnp.dot]):
        assert_identical(rjax.load(path, kernel=handed).scores(h=H), original.scores(h=H))
    with pytest.raises(ValueError, match=r"your own gaussian, dot.*kernel=\.\.\."):
        rjax.load(path)
    with pytest.raises(ValueError, match="other values"):
        rjax.load(path, kernel=[gaussian, lambda a, b: 2 * a @ b])


def test_params_in_a_users_own_container(path):
    original = rjax.cca(X, H, k=2, kernel=rjax.Kernel(gaussian, Params(4.0)))
    rjax.save(path, original)
    assert_identical(rjax.load(path, kernel=rjax.Kernel(gaussian, Params(0.0))), original)
    with pytest.raises(ValueError, match="container of your own"):
        rjax.load(path, kernel=gaussian)


def test_float64_is_never_narrowed_silently(path):
    with jax.enable_x64():
        original = rjax.cca(np.float64(X), H, kernel=rjax.Linear())
        rjax.save(path, original)
        assert_identical(rjax.load(path), original)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        rjax.load(path)


def test_a_failed_save_keeps_the_old_file(path, routing, monkeypatch):
    rjax.save(path, routing.summary)
    before = path.read_bytes()

    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        rjax.save(path, routing)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_other_files_are_refused(path, routing):
    rjax.save(path, routing)
    whole = path.read_bytes()
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load(whole)
    for content, message in [
        (whole[:-9], "truncated"),
        (pickle.dumps({"sigma": 1}), "not safetensors"),
        (safetensors.numpy.save({"a": X}), "not written by rjax.save"),
        (safetensors.numpy.save(arrays, metadata | {"format": "99"}), "format 99.*upgrade"),
        (
            safetensors.numpy.save(arrays, metadata | {"tree": '{"class": "os", "fields": {}}'}),
            "damaged",
        ),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            rjax.load(path)


@pytest.mark.parametrize("name", ["exact", "nystrom", "fourier"])
def test_files_of_format_1_still_open(name):
    """These were written once, with the scores that they gave then. Never regenerate them."""
    folder = Path(__file__).parent / "format_1"
    rows = {view: np.array(a) for view, a in json.loads((folder / "rows.json").read_text()).items()}
    loaded = rjax.load(folder / f"{name}.safetensors", kernel=gaussian)
    routing = getattr(loaded, "routing", loaded)
    scores = routing.scores(**{view: array[:3] for view, array in rows.items()})
    expected = json.loads((folder / "scores.json").read_text())[name]
    assert_allclose(np.hstack(jax.tree.leaves(scores)), expected, atol=1e-3)
    if name == "fourier":
        assert_allclose(rjax.observe(routing, rows["h"], rows["y"]).R, routing.R, atol=2e-3)


def assert_reads_as(found, wanted, place):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), place
        for name in wanted:
            assert_reads_as(found[name], wanted[name], f"{place}.{name}")
    elif not re.search(r"\.(twice|scores|gram|observed)", place) or isinstance(wanted, str):
        assert_array_equal(found, wanted, err_msg=place)
    else:  # computed anew from what was stored
        assert_allclose(np.float64(found), np.float64(wanted), atol=1e-3, err_msg=place)


@pytest.mark.filterwarnings("ignore::rjax.ConvergenceWarning")
@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parts[-3]} {path.stem}")
def test_a_file_of_every_kind_and_format_opens_whole(path, tmp_path):
    """`tests.io.stored` wrote these once, with what could be read from them. Never rewrite them."""
    loaded = rjax.load(path, kernel=stored.laplace)
    wanted = json.loads((path.parent / "readings.json").read_text())[path.stem]
    assert_reads_as(stored.readings(loaded), wanted, path.stem)

    if path.stem in FINDINGS:  # they are no pytrees, and the next test holds them whole
        return
    held = {np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(loaded)}
    with safe_open(path, "numpy") as file:
        probes = re.findall(r'"probe": {"array": "(\w+)"', file.metadata()["tree"])
        assert all(file.get_tensor(name).tobytes() in held for name in {*file.keys()} - {*probes})
    rjax.save(tmp_path / "again", loaded)
    assert_identical(rjax.load(tmp_path / "again", kernel=stored.laplace), loaded)


def test_traces_effects_verdicts_and_rankings_come_back_whole(path, tmp_path):
    found = stored.findings()
    for result in found.values():
        rjax.save(path, result)
        loaded = rjax.load(path)
        assert (type(loaded), repr(loaded)) == (type(result), repr(result))
        assert str(loaded.table()) == str(result.table())
        assert rjax.plot(loaded).axes
    rjax.save(path, traced := found["trace"])
    for name, each in {"before": traced, "after": (loaded := rjax.load(path))}.items():
        each.write(tmp_path / name)
    for file in ("trace.json", "report.html"):
        assert (tmp_path / "after" / file).read_bytes() == (tmp_path / "before" / file).read_bytes()
    h = np.eye(3)
    assert_array_equal(*(t.layers["hidden.0"].causal.scores(h=h).w_tilde for t in (traced, loaded)))
    titles = [axes.get_title() for axes in rjax.plot({"old": traced, "new": loaded}).axes]
    assert titles[:4] == ["old: the whole layer", "new: the whole layer", "old: a", "new: a"]


@pytest.mark.filterwarnings("ignore::rjax.ConvergenceWarning")
@pytest.mark.parametrize(
    "folder", sorted({path.parent for path in STORED}), ids=lambda f: f.parent.name
)
def test_a_stored_checkpoint_resumes(folder, path):
    path.write_bytes((folder / "checkpoint.safetensors").read_bytes())
    job = {"k": 2, "sample": stored.batch(), "checkpoint": path, **stored.STREAM}
    found = rjax.route_stream([stored.batch()] * 2, **job)
    wanted = json.loads((folder / "readings.json").read_text())["checkpoint"]["twice"]
    assert_reads_as(stored.readings(found), wanted, "checkpoint.twice")


def test_the_stored_files_cover_the_schema_and_name_no_class():
    newest = [path for path in STORED if path.parts[-3] == f"format_{schema.FORMAT}"]
    trees = []
    for path in newest:
        with safe_open(path, "numpy") as file:
            trees.append(file.metadata()["tree"])
    words = set(re.findall(r'"([^"]+)"', " ".join(trees)))
    assert schema.KINDS.keys() <= words
    assert not {read_as.__name__ for read_as, _ in schema.KINDS.values()} & words
