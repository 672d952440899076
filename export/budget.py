"""Estimates an export's memory, disk and time from the model's shape, and refuses what cannot fit."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from backends.qnn.shards import CONTEXT_LIMIT
from export.calibration import HELD_OUT
from export.gradients import WIDEST
from export.modes import EFFORTS
from export.plan import Plan, fitted_samples, weight_bytes
from export.precision import fast_dtype
from export.recipe import Recipe
from export.selftext import CACHE_BYTES, writer_bytes
from runtime import ranks
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.layers import weighted
from runtime.products import linear

GIB = 2**30
LIBRARIES = 0.7 * GIB  # PyTorch and the rest, in each process
# Measured on the HTP compiler and emulator, for each byte of the file or, for the emulator, each weight.
COMPILER_MEMORY, COMPILER_SECONDS, EMULATOR_SECONDS = 10, 1.7e-7, 1.5e-7
OTHER_MEMORY = 3  # for each byte of a file that is only copied together


@dataclass(frozen=True)
class Budget:
    """Bytes and seconds. Memory leaves out mapped files, which the system can take back."""

    memory: float
    gpu: float
    disk: float
    seconds: float

    def __str__(self) -> str:
        gpu = f", {self.gpu / GIB:.1f} GiB on the GPU" if self.gpu else ""
        sizes = f"{self.memory / GIB:.1f} GiB of memory{gpu}, {max(self.disk / GIB, 0.1):.1f} GiB of disk"
        return f"Estimate: {sizes}, and roughly {max(1, round(self.seconds / 60))} min."


def speed(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds a second, in a large product."""
    x, best = torch.ones(size := 4096 if device.type == "cuda" else 768, size, device=device, dtype=dtype), 1e9
    for _ in range(3):
        began = time.perf_counter()
        linear(x, x)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return size**3 / best


def estimate(decoder: Decoder, plan: Plan, recipe: Recipe, solving: bool) -> Budget:
    config, device, effort = decoder.config, decoder.device, EFFORTS[recipe.effort]
    shapes = [layer.shape for layer in weighted(decoder.layers[0]).values()]
    block, table = sum(rows * columns for rows, columns in shapes), config.vocab_size * config.dim
    weights, file = block * config.n_layers + table, weight_bytes(decoder, plan)
    samples, length = fitted_samples(plan, recipe) * solving, min(recipe.calibration_seq_length, decoder.context)
    tokens, wide = samples * length / ranks.world(), config.hidden_dim
    graded = min(samples, effort.gradient_samples or samples * bool(recipe.target_kl or recipe.target_size)) * length
    trained = block * config.n_layers if effort.distill and samples else 0

    cache = 2 * config.n_layers * config.n_kv_heads * config.head_dim
    writing = writer_bytes(decoder) + min(CACHE_BYTES, 2 * cache * (tokens + HELD_OUT * length))
    fitting = 10 * block + (16 * wide**2 + 24 * wide * config.dim + tokens * (28 * config.dim + 4 * wide)) * bool(
        samples
    )
    checking = 8 * cache * decoder.context + 16 * 512 * config.vocab_size
    compute = max(writing, fitting, checking, 20 * trained + 4 * table)
    shards = recipe.shards or -(-file // CONTEXT_LIMIT)
    compiling = file / shards * COMPILER_MEMORY * (recipe.scheme.backend == "qnn")
    lowering = (LIBRARIES + max(compiling, OTHER_MEMORY * file)) * recipe.lowers
    on_gpu = device.type == "cuda"
    memory = LIBRARIES + max(0 if on_gpu else compute, 2 * file + 4 * table, lowering)

    hessians = 4 * sum(rows * (rows if rows <= WIDEST else 1) for rows, _ in shapes) * bool(graded)
    steps: float = (
        (weights + table + 4 * trained) * solving * (3 if recipe.target_kl else 2 if recipe.target_size else 1)
    )
    steps += config.n_layers * (hessians + 4 * graded * config.dim) + 16 * tokens * config.dim
    stored = {"packed": file, "int": weights + table, "fake": 6 * (weights + table)}[recipe.save_format]
    disk = steps * local_ranks() + stored + file * recipe.lowers * (4 if recipe.verify else 2)

    fast = weights * (5 * tokens + 3 * graded) + 4 * trained * tokens
    exact = weights * 12_000 + config.n_layers * (tokens * (wide**2 + 8 * config.dim**2) + 2 * wide**3) * bool(samples)
    seconds = 1.1 * (fast / speed(device, fast_dtype(device)) + exact / speed(device, torch.float32))
    if recipe.lowers and recipe.scheme.backend == "qnn":
        seconds += file * COMPILER_SECONDS + (file * COMPILER_SECONDS + weights * EMULATOR_SECONDS) * recipe.verify
    return Budget(memory, (compute + LIBRARIES) * on_gpu, disk, seconds)


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks.world() > 1 else 1


def free_memory() -> float:
    """What this process holds or could still get, within its container's limit."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free + LIBRARIES
    with suppress(OSError, ValueError):  # no such file, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def require(budget: Budget, device: torch.device, folder: Path) -> None:
    """`folder` holds the work, of which an earlier run may have done some."""
    smaller = "Try --effort quick, fewer --calibration_samples, or --eval-only"
    if budget.memory > (free := free_memory()):
        raise Refusal(
            f"This takes about {budget.memory / GIB:.1f} GiB of memory, and {free / GIB:.1f} is free. {smaller}."
        )
    if budget.gpu and budget.gpu > (
        free := torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() + LIBRARIES
    ):
        raise Refusal(f"This takes about {budget.gpu / GIB:.1f} GiB on the GPU, which has {free / GIB:.1f}. {smaller}.")
    done = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) * local_ranks()
    if budget.disk > (free := shutil.disk_usage(folder).free + done):
        raise Refusal(
            f"This takes about {budget.disk / GIB:.1f} GiB of disk, and {free / GIB:.1f} is free. Give -o another disk."
        )
