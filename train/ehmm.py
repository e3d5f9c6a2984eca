"""A transformer or a GRU learns to predict an energy-based HMM.

--process is random_ehmm or srrmod, with --parameters as JSON; or a .npz or .safetensors file with
matrices[symbol, from, to], start and final. --phases 3 starts SRRMod anywhere in a block.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Literal

from rjax import models, processes
from train import sequences
from train.command import command
from train.sequences import run

MAKERS = {
    "random_ehmm": functools.partial(processes.random_ehmm, dimension=7, symbols=3),
    "srrmod": functools.partial(processes.srrmod, additive=True),
}


@dataclasses.dataclass(frozen=True)
class Config(sequences.SequenceConfig):
    process: str = "random_ehmm"
    normalization: Literal["local", "global"] = "local"
    phases: int = 1

    def ehmm(self) -> processes.EHMM:
        arrays = self.arrays("matrices", "start", "final")
        if arrays is None:
            return self.named(MAKERS)
        return processes.EHMM(arrays["matrices"], arrays["start"], final=arrays["final"])

    def distribution(self) -> processes.Process:
        if self.normalization == "local":
            return self.ehmm().local_distribution(phases=self.phases)
        if self.phases != 1:
            raise ValueError("phases goes only with the local distribution")
        return self.ehmm().global_distribution(self.length)


QUICK = Config(**sequences.QUICK_FIELDS)


def load(directory: Path | str) -> tuple[Config, models.Run]:
    return sequences.load(Config, directory)


app = command({"full": Config(), "quick": QUICK}, run, __doc__)

if __name__ == "__main__":
    app()
