"""Arrays of every length, with guards between them."""

import numpy as np

from tests.support.model import normal

GUARD = 1232


class Runs:
    """Runs of every length from 0 to `longest` in one array, `offset` elements past alignment."""

    def __init__(self, device, dtype, offset, seed, longest=130):
        shape = longest + 1, (longest + offset) // 32 * 32 + 32
        self.device, self.before = device, np.full(shape, GUARD, dtype)
        self.inside = np.zeros(shape, bool)
        runs = [(length, slice(offset, offset + length)) for length in range(longest + 1)]
        for run in runs:
            self.inside[run] = True
        self.old = normal(np.random.default_rng(seed), self.inside.sum(), dtype)
        self.before[self.inside] = self.old
        views = [self.before[run] for run in runs]
        self.whole, *self.arrays = device.put_together(self.before, *views)

    def new(self):
        after = self.device.get(self.whole)
        assert (after[~self.inside] == GUARD).all()
        return after[self.inside]
