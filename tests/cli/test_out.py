import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rjax.cli.main import app
from rjax.workflows.files.output import LOCK, reserved, scratch_folder

NAMES = ["--x", "x", "--h", "h", "--y", "y"]
HOLDER = """
import sys, filelock
with filelock.FileLock(sys.argv[1]):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    "command", [["route", "a.npz", *NAMES], ["compare", "a.npz", "b.npz", *NAMES], ["demo"]]
)
def test_a_second_run_on_one_folder_is_refused_before_it_starts(tmp_path, command):
    with reserved(tmp_path / "out") as out:
        result = CliRunner().invoke(app, [*command, "--out", str(out)])
        assert os.listdir(out) == [LOCK]
    assert result.exit_code == 1
    assert result.output == f"error: another run is writing to {out}; wait, or give another --out\n"
    assert not os.listdir(out)


def test_a_killed_run_leaves_the_folder_free(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path / LOCK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        with pytest.raises(OSError, match="another run"), reserved(tmp_path):
            pass
        holder.kill()
    with reserved(tmp_path), scratch_folder(tmp_path / "scratch") as folder:
        (folder / "fit").touch()
    assert not os.listdir(tmp_path)


def test_a_failed_run_removes_the_folders_that_it_made(tmp_path):
    with pytest.raises(KeyboardInterrupt), reserved(tmp_path / "new" / "out"):
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["report.html", "trace.json"])
def test_a_page_that_rjax_did_not_write_stays(tmp_path, name):
    (tmp_path / name).write_text("<!DOCTYPE html><p>My thesis")
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path)])
    assert "was not written by rjax" in result.output
    assert (tmp_path / name).read_text() == "<!DOCTYPE html><p>My thesis"
