"""Trains a small byte-level language model with its weights and optimizer state sharded by FSDP2.

    torchrun --nproc-per-node 2 examples/fsdp.py

It runs on GPUs where there are any, and else on the CPU. With --resume it goes on from its
checkpoint, on any number of ranks that divides the batch.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pyrift.torch

BYTES, WIDTH, CONTEXT, BATCH_SIZE = 256, 64, 32, 24


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.output = nn.Linear(WIDTH, BYTES)

    def forward(self, passages: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte from those before it."""
        hidden = self.symbols(passages[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, hidden.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.output(hidden).mT, passages[:, 1:])


def own_passages(text: torch.Tensor, step: int) -> torch.Tensor:
    """This rank's share of a batch that depends only on the step."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (BATCH_SIZE,), generator=generator)
    return text.unfold(0, CONTEXT + 1, 1)[starts.view(dist.get_world_size(), -1)[dist.get_rank()]]


def train(device: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model, mesh = LanguageModel(), init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    # The norm covers every shard, and a NaN on one rank makes all of them skip the step.
    optimizer = pyrift.torch.AdamW(model.parameters(), lr=3e-3, max_grad_norm=0.5)

    done = torch.tensor(0)
    if arguments.resume:
        weights, state = get_state_dict(model, optimizer)
        saved = {"model": weights, "optimizer": state, "done": done}
        load(saved, checkpoint_id=arguments.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    text = torch.tensor(list("\n".join(topics.values()).encode()))
    for step in range(int(done) + 1, arguments.steps + 1):
        optimizer.zero_grad()
        loss = model(own_passages(text, step).to(device))
        loss.backward()
        optimizer.step()
        done += 1
        if step % 10 == 0:
            dist.all_reduce(mean := loss.detach() / dist.get_world_size())
            if dist.get_rank() == 0 and optimizer.last_step:
                print(f"step {step}: loss {mean:.4f}, norm {optimizer.last_step.gradient_norm:.4f}")

    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state, "done": done}
    save(saved, checkpoint_id=arguments.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, default="fsdp-run", help="default: %(default)s")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(device, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
