"""One rank, which plays the scenarios that its folder lists."""

import sys
import warnings
from pathlib import Path

from tests.torch.rank_group import joined
from tests.torch.ranks import find_scenarios

rank, folder, scenarios = int(sys.argv[1]), Path(sys.argv[2]), find_scenarios()
warnings.filterwarnings("error", "skipped a step")
with joined(rank, folder):
    for name in (folder / "scenarios").read_text().split():
        scenarios[name](folder)
        print(f"{name} passed", flush=True)
