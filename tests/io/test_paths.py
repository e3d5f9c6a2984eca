"""Paths in buckets. The bucket is a dict in memory, and no test here reaches a network."""

import errno
import io
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pytest
import safetensors.numpy
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import rjax
from rjax.cli.main import app
from rjax.inputs.paths import as_path
from rjax.io.arrays import open_arrays
from rjax.models import checkpoints
from rjax.workflows.files.output import LOCK, reserved, scratch_folder
from tests import systems
from tests.io.checks import TABLE, assert_holds

X, H, Y = systems.network(60)
JOB = ["--x", "x", "--h", "h", "--y", "y", "--kernel", "linear", "--k", "1", "--resamples", "0"]


class Bucket(MemoryFileSystem):
    """Like a real one, it has keys and no folders."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def mkdir(self, *_, **__):
        pass

    def glob(self, path, **options):
        return [key.lstrip("/") for key in super().glob(path, **options)]


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    fake = Bucket()

    def driver(name):
        if name != "gcs":
            raise ImportError(f"Install {name}fs")
        return fake

    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", driver)
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.chdir(tmp_path)
    yield fake
    assert not os.listdir(tmp_path)


def saved(write, *arguments, **arrays):
    write(stream := io.BytesIO(), *arguments, **arrays)
    return stream.getvalue()


def test_local_paths_stay_local_and_others_are_repaired_or_refused():
    for local in ("/gs/scratch/a.npz", "/hf/a.npz", "C:/a.npz", "run:1/a.npz"):
        assert type(as_path(local)) is type(Path())
    assert str(as_path(Path("gs://b/run") / "a.npz")) == "gs://b/run/a.npz"
    with pytest.raises(ValueError, match="cannot use gcs://b/a: give a local path"):
        as_path("gcs://b/a")
    with pytest.raises(OSError, match="cannot reach s3://b/a: Install s3fs"):
        as_path("s3://b/a")


def test_every_format_is_read_from_a_bucket(bucket):
    def hdf5(stream):
        with h5py.File(stream, "w") as file:
            file["h"] = TABLE[3:]

    bucket.pipe("gs://b/shards/p1.npz", saved(np.savez_compressed, h=TABLE[:1]))
    bucket.pipe("gs://b/shards/p2.safetensors", safetensors.numpy.save({"h": TABLE[1:3]}))
    bucket.pipe("gs://b/shards/p10.h5", saved(hdf5))
    bucket.pipe("gs://b/plain/h.npy", saved(np.save, np.asfortranarray(TABLE)))
    for folder in ("gs://b/shards/", "gs://b/plain"):
        assert_holds(open_arrays(folder), "h", TABLE)
    assert open_arrays("gs://b/plain").versions(["h"])[0][:2] == ("gs://b/plain/h.npy", 368)
    with pytest.raises(FileNotFoundError, match=r"gs://b/a\.npz does not exist"):
        open_arrays("gs://b/a.npz")


def test_tensors_are_read_from_a_bucket(bucket):
    torch = pytest.importorskip("torch")
    bucket.pipe("gs://b/a.pt", saved(lambda file: torch.save({"h": torch.tensor(TABLE)}, file)))
    assert_holds(open_arrays("gs://b/a.pt"), "h", TABLE)


def test_results_and_checkpoints_of_streams_are_kept_in_a_bucket(bucket):
    options = {"k": 1, "kernel": rjax.Linear(), "checkpoint": "gs://b/new/stream"}
    routing = rjax.route_stream([(X, H, Y)], **options)
    with pytest.raises(ValueError, match="gs://b/new/stream was made with other data"):
        rjax.route_stream([(X, -H, Y)], **options)
    rjax.save("gs://b/other/routing", routing)
    assert_array_equal(rjax.load("gs://b/other/routing").sigma, routing.sigma)
    assert sorted(bucket.store) == ["/b/new/stream", "/b/other/routing"]


@pytest.mark.parametrize("how", [[], ["--stream"]])
def test_the_command_reads_from_a_bucket_and_writes_to_one(bucket, monkeypatch, how):
    monkeypatch.setattr("rjax.report.page.to_html", lambda report: "the page")
    bucket.pipe("gs://b/a.npz", saved(np.savez, x=X, h=H, y=Y))
    bucket.pipe(f"gs://b/out/{LOCK}", b"as a killed run leaves it")
    result = CliRunner().invoke(app, ["route", "gs://b/a.npz", *JOB, *how, "--out", "gs://b/out"])
    assert "Wrote gs://b/out/report.html" in result.output
    assert sorted(bucket.store) == ["/b/a.npz", "/b/out/report.html", "/b/out/routing.json"]
    found = json.loads(bucket.cat("gs://b/out/routing.json"))
    expected = rjax.validate(X, H, Y, k=1, kernel=rjax.Linear()).routing.sigma
    assert_allclose(found["layers"][0]["sigma"], expected, atol=1e-6)
    assert found["settings"]["source"] == "a.npz"


def test_a_run_whose_folder_a_later_run_took_writes_nothing(bucket, monkeypatch):
    def overtaken(report):
        bucket.pipe(f"gs://b/out/{LOCK}", b"of the later run")
        return "the page"

    monkeypatch.setattr("rjax.report.page.to_html", overtaken)
    bucket.pipe("gs://b/a.npz", saved(np.savez, x=X, h=H, y=Y))
    result = CliRunner().invoke(app, ["route", "gs://b/a.npz", *JOB, "--out", "gs://b/out"])
    assert "error: a later run has taken gs://b/out" in result.output
    assert sorted(bucket.store) == ["/b/a.npz", f"/b/out/{LOCK}"]


def test_scratch_files_in_a_bucket_go_after_a_success(bucket):
    with reserved("gs://b/out") as out, scratch_folder(out / "scratch") as folder:
        (folder / "fit").write_bytes(b"")
    assert not bucket.store


def test_training_in_a_bucket_passes_over_an_unfinished_step_and_replaces_it(bucket, monkeypatch):
    """Orbax's writer has a client of its own, which the fake bucket cannot stand in for."""
    orbax = mock.MagicMock()
    orbax.utils = SimpleNamespace(is_checkpoint_finalized=lambda path: (path / "done").exists())
    monkeypatch.setattr(checkpoints, "_orbax", lambda: orbax)
    for key in ("step_0/done", "step_20/done", "step_100/half"):
        bucket.pipe(f"gs://b/run/{key}", b"")
    store = checkpoints.OnDisk("gs://b/run")
    assert store.steps() == [0, 20]
    store.save(100, {}, {})
    (path, _), options = orbax.Checkpointer().__enter__().save.call_args
    assert (str(path), options) == ("gs://b/run/step_100", {"force": True})
    with pytest.raises(FileNotFoundError, match="gs://b/none has no checkpoints"):
        rjax.models.load_settings("gs://b/none")


def test_a_failed_write_names_the_file_and_not_its_draft(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"^cannot write pair: No space left on device$") as caught:
        rjax.save("pair", rjax.cca(X, H, k=1, kernel=rjax.Linear()))
    assert caught.value.errno == errno.ENOSPC
