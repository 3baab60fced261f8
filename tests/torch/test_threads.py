"""librift shares OpenMP's threads with torch."""

import numpy as np
import torch

from tests.support.devices import Cpu
from tests.support.model import Model, random_arrays
from tests.support.programs import python
from tests.support.variants import ADAM


def test_a_child_that_imports_after_the_fork_does_not_hang():
    script = """
        import os, signal, torch
        torch.set_num_threads(2)
        gradient = torch.ones(2**22).mul_(1)
        if child := os.fork():
            raise SystemExit(os.waitpid(child, 0)[1] != 0)
        signal.alarm(60)
        import pyrift
        print(pyrift.global_gradient_norm([gradient.numpy()]))
    """
    assert python("-c", script).strip() == "2048.0"


def test_threads_shared_with_torch_keep_their_subnormals():
    Model(Cpu(), ADAM, random_arrays(0, shapes={"large": (700_001,)})).train(1)
    subnormals = torch.from_numpy(np.full(2**20, 1e-40, np.float32))
    assert (subnormals * 2).numpy().all()
