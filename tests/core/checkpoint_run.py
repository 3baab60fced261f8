"""A small training run with everything that a checkpoint holds."""

import numpy as np

import pyrift


class Run:
    def __init__(self, seed, steps=2, rule=pyrift.Adam, **options):
        self.rng = np.random.default_rng(seed)
        self.weights = {
            "a": self.rng.standard_normal((2, 3), np.float32),
            "b": self.rng.standard_normal(2),
        }
        self.optimizer = rule(self.weights, **options)
        for _ in range(steps):
            self.step()

    def step(self):
        self.optimizer.step([self.rng.standard_normal(w.shape) for w in self.weights.values()])

    def save(self, path, **extras):
        pyrift.save_checkpoint(path, self.weights, self.optimizer, rng=self.rng, **extras)

    def load(self, path):
        return pyrift.load_checkpoint(path, self.weights, self.optimizer, rng=self.rng)

    def snapshot(self):
        arrays = self.weights | self.optimizer.state()
        return {key: array.tobytes() for key, array in arrays.items()}, self.rng.bit_generator.state


def snapshot_in(path):
    run = Run(seed=99)
    run.load(path)
    return run.snapshot()
