"""A transformer or a GRU learns to predict an HMM.

--process is a name, with --parameters as JSON: mess3, '{"x": 0.15, "alpha": 0.6}'. Or it is a .npz
or .safetensors file with transitions[symbol, from, to], perhaps start, and final if generalised.
"""

import dataclasses
from pathlib import Path

from rjax import models, processes
from train import sequences
from train.command import command
from train.sequences import run

NAMES = [
    "mess3",
    "rrxor",
    "z1r",
    "golden_mean",
    "even",
    "sns",
    "two_state",
    "bloch_walk",
    "rrmod",
    "random_hmm",
]


@dataclasses.dataclass(frozen=True)
class Config(sequences.SequenceConfig):
    process: str = "mess3"

    def distribution(self) -> processes.Process:
        arrays = self.arrays("transitions")
        if arrays is None:
            return self.named({name: getattr(processes, name) for name in NAMES})
        if "final" in arrays:
            return processes.GHMM(arrays["transitions"], arrays.get("start"), final=arrays["final"])
        return processes.HMM(arrays["transitions"], arrays.get("start"))


QUICK = Config(**sequences.QUICK_FIELDS)


def load(directory: Path | str) -> tuple[Config, models.Run]:
    return sequences.load(Config, directory)


app = command({"full": Config(), "quick": QUICK}, run, __doc__)

if __name__ == "__main__":
    app()
