"""A process fixes its devices when it starts, so these tests start others."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.clusters import jobs

PATIENCE = 900  # seconds, after which processes are taken to be waiting for each other


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    path = tmp_path_factory.mktemp("clusters") / "results.npz"
    np.savez(path, **jobs.on_one_device())
    return path


def run_together(commands, devices, one_device, folder):
    """Every command must succeed. When one fails, the others are not left waiting for it."""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    settings |= {"OPENBLAS_NUM_THREADS": "1", "ONE_DEVICE_RESULTS": str(one_device)}
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | settings}
    with (folder / "output").open("w") as output:
        children = [
            subprocess.Popen(
                [sys.executable, "-m", *words], stdout=output, stderr=output, **options
            )
            for words in commands
        ]
    try:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            codes = [child.poll() for child in children]
            if any(codes) or None not in codes:
                break
            time.sleep(0.2)
    finally:
        for child in children:
            child.kill()
    codes = [child.wait() for child in children]
    assert not any(codes), (folder / "output").read_text()


def test_on_eight_devices(one_device, tmp_path, pytestconfig):
    command = ["pytest", "-p", "no:cacheprovider", "tests/clusters/eight_devices.py"]
    command += ["--quick-compile"] * pytestconfig.getoption("--quick-compile")
    run_together([command], 8, one_device, tmp_path)


def test_in_two_processes(one_device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [["tests.clusters.two_processes", address, number, tmp_path] for number in "01"]
    run_together(commands, 2, one_device, tmp_path)
