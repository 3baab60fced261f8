"""Makes each call under a cap on the address space that rises until the call succeeds.

Usage: python -m tests.stress.capped DIRECTORY KIBIBYTES_PER_RISE TRAINER...
"""

import copy
import itertools
import resource
import sys
from pathlib import Path

import numpy as np
import torch

import pyrift
from tests.stress import trainers

LENGTH = 1 << 19


def fails_with(room, call):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    uncapped = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + room, uncapped[1]))
    try:
        call()
    except MemoryError:
        return True
    except RuntimeError as error:  # how torch reports a tensor that it cannot allocate
        if "can't allocate memory" in str(error):
            return True
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, uncapped)
    return False


def calls_on(trainer, path):
    saved = None

    def save():
        nonlocal saved
        saved = copy.deepcopy(trainer.save())

    yield "make", lambda: type(trainer)(LENGTH)
    yield "step", trainer.step
    for _ in range(2):  # which bring in the latecomers
        trainer.fill()
        yield "step", trainer.step
    if isinstance(trainer, trainers.TorchHead):
        yield "head", trainer.fill
    if isinstance(trainer, trainers.Evaluating):
        yield "average", trainer.visit_average
        yield "eval", trainer.optimizer.eval
        yield "train", trainer.optimizer.train
    yield "state", save
    trainer.step()
    yield "load", lambda: trainer.load(saved)
    if isinstance(trainer, trainers.Core):
        arguments = path, trainer.parameters, trainer.optimizer
        yield "save_checkpoint", lambda: pyrift.save_checkpoint(*arguments)
        trainer.step()
        yield "load_checkpoint", lambda: pyrift.load_checkpoint(*arguments)
    trainer.fill()
    yield "step", trainer.step


def run(kind, path, rooms):
    trainer = trainers.trained(kind, 0, LENGTH)
    for name, call in calls_on(trainer, path):
        before = trainer.snapshot()
        for refusals, room in enumerate(rooms()):
            if not fails_with(room, call):
                print(kind.__name__, name, refusals)
                break
            assert trainer.snapshot() == before, f"{kind}: {name} failed halfway with {room} bytes"
    return trainer.snapshot()


if __name__ == "__main__":
    path, rise = Path(sys.argv[1], "run.riftckpt"), int(sys.argv[2]) << 10
    torch.set_num_threads(1)  # or torch's own first use of threads would end the process
    trainers.Torch()  # torch imports a great deal for its first optimizer
    np.ones((200, 200)) @ np.ones((200, 200))  # OpenBLAS ends the process if it gets no buffer
    pyrift.set_thread_count(4)
    for kind in (getattr(trainers, name) for name in sys.argv[3:]):
        capped = run(kind, path, lambda: itertools.count(64 << 10, rise))
        assert capped == run(kind, path, lambda: [1 << 40]), kind
