"""The process group of a program that `on_ranks` runs."""

import contextlib
import datetime

import torch.distributed as dist


@contextlib.contextmanager
def joined(rank, folder, count=2):
    store, patience = f"file://{folder}/store", datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, patience, world_size=count, rank=rank)
    yield
    dist.destroy_process_group()
