"""The demos from a cold start, over several seeds: python -m benchmarks.demos"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.timing import describe_machine, seconds


def run(name: str, seed: int) -> tuple[float, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "rjax", "demo", name, "--seed", str(seed), "--out", out]
        time = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        return time, json.loads((Path(out) / "routing.json").read_text())["findings"]


def main() -> None:
    describe_machine("jax", "flax")
    for seed in range(8):
        time, found = run("grokking", seed)
        trained, untrained = (n["same_frequency_share"] for n in found["networks"].values())
        print(
            f"grokking, seed {seed}: {time:.0f} s, test accuracy "
            f"{found['training']['test_accuracy'][-1]:.3f}, same-frequency share {trained:.3f}, "
            f"untrained {untrained:.3f}"
        )
    for seed in range(3):
        time, found = run("mess3", seed)
        probes = found["probes"]
        print(
            f"mess3, seed {seed}: {time:.0f} s, last layer's R² {probes['r2'][-1]:.3f}, "
            f"untrained {probes['untrained'][-1]:.3f}, last three tokens {probes['ngram']:.3f}"
        )


if __name__ == "__main__":
    main()
