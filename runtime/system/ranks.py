"""Which device a process computes on, and its place among those that torchrun started."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta

import torch
import torch.distributed as dist

from runtime.system.errors import Refusal
from runtime.system.marks import collective

PATIENCE = timedelta(days=1)  # the other ranks wait while the first compiles


def rank() -> int:
    return dist.get_rank() if world() > 1 else 0


def is_first() -> bool:
    """The rank that reads the terminal, and writes the results."""
    return rank() == 0


def world() -> int:
    """How many processes have joined; 1 outside `joined`."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def choose_device(name: str | None = None) -> torch.device:
    """The named device; else a GPU where there is one. Under torchrun, `cuda` is each process's own."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise Refusal(f"--device {name}: write cpu, cuda, or cuda:N.")
    if name == "cpu":
        return torch.device(name)
    if ":" in name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise Refusal(f"--device {name} would put every rank on one GPU. Write --device cuda.")
    index, count = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise Refusal(f"There is no cuda:{index}: PyTorch sees {count} GPUs here. Use those, or --device cpu.")
    return torch.device("cuda", index)


@collective
@contextmanager
def joined(name: str | None = None) -> Iterator[torch.device]:
    """Gives the device. Under torchrun it also joins the other ranks, and silences all but the first.

    An error leaves the block before it is printed, so any rank can still say why it stopped.
    """
    device = choose_device(name)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ and world() == 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            stack.callback(dist.destroy_process_group)
            if rank():
                sink = stack.enter_context(open(os.devnull, "w"))
                stack.enter_context(redirect_stdout(sink))
                stack.enter_context(redirect_stderr(sink))
        yield device
