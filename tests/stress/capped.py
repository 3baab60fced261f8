"""Makes each call under a cap on the address space that rises until the call succeeds.

Usage: python -m tests.stress.capped TRAINER DIRECTORY KIBIBYTES_PER_RISE
"""

import copy
import itertools
import resource
import sys
from pathlib import Path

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
                print(name, refusals)
                break
            assert trainer.snapshot() == before, f"{name} failed halfway with {room} bytes"
    return trainer.snapshot()


if __name__ == "__main__":
    kind, path = getattr(trainers, sys.argv[1]), Path(sys.argv[2], "run.riftckpt")
    torch.set_num_threads(1)  # or torch's own first use of threads would end the process
    kind()  # torch imports a great deal for its first optimizer
    pyrift.set_thread_count(4)
    capped = run(kind, path, lambda: itertools.count(64 << 10, int(sys.argv[3]) << 10))
    assert capped == run(kind, path, lambda: [1 << 40])
