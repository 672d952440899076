"""Estimates an export's memory, disk and time from the model's shape, and refuses what cannot fit.

The stages run one after another, so the peak memory is that of the largest. Each stage has a function here, which
adds up what it holds. A constant called measured was fitted to real exports; the rest follow from the code.
"""

import math
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from export.calibration.samples import HELD_OUT
from export.calibration.self_written import CACHE_BYTES, writer_bytes
from export.precision import fast_dtype
from export.quantize.observers import READ_TOKENS
from export.quantize.stage_scores import PROBE_TOKENS
from export.recipe.settings import QuantizeOptions, Settings
from export.weights.distillation import PASS_VALUES, batch_size
from export.weights.fisher import height, row_groups, teams
from export.weights.plan import Plan, fisher_samples, fitted_samples, weight_bytes
from runtime.engines.engine import PIECE
from runtime.engines.pytorch.eager import SCORES
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.model.products import linear
from runtime.system import ranks
from runtime.system.errors import Refusal

MIB, GIB = 2**20, 2**30
FLOAT, HALF = 4, 2  # bytes

# Memory, measured.
LIBRARIES = 520 * MIB  # PyTorch, Transformers and the rest, in the main process
CUDA_CONTEXT = 800 * MIB  # on the GPU

# Memory, from the code.
STAGE_SCORE_LOGITS = 8  # two models' logits, their logarithms, and the steps of KL between them
CHECK_LOGITS = 5  # two models' logits for this piece and the last, and the slabs that one is joined from
SCORE_COPIES = 4  # scores, masked scores, weights, and one of those being rounded
GRADIENT_SCORE_COPIES = 6  # of one sample's: three steps of attention, and the gradient of each
BLOCK_BYTES = 10  # for each weight of the block being solved: its source, its transformed form and its codes
HESSIAN_COPIES = 4  # of the widest layer's: itself, its damped and its reordered form, and its factor
WIDEST_COPIES = 6  # of that layer's matrix, while it is refitted and rounded
STREAM_COPIES = 7  # of the samples' residual stream: two models', before and after a branch, and what the fit reads
TRAINING_BYTES = 20  # for each distilled weight: its value, its gradient, Adam's two moments, and its scaled form
TRAINING_STREAMS = 20  # what a backward pass keeps of a block, in units of its residual stream

# Disk.
FAKE_BYTES = FLOAT + HALF  # for each weight of a fake checkpoint, which keeps the source beside it
SAVED_STREAMS = 4  # the two models' streams, for the finished block and the next
PROGRAM_COPIES = 2  # a program is on disk as its contexts, and whole

# Time. A pass costs one multiply-add for each weight and token.
SAMPLE_PASSES = 5  # writing a sample, and both models' passes to gather statistics and to go on
GRADIENT_PASSES, TRAINING_PASSES = 3, 5  # forward twice and backward; training adds writing and weights' gradients
CHECKED_TOKENS = 18_000  # read in float32 by the stages' scores, the ranges and the checks together
STREAM_MOMENTS = 8  # matrices of the stream's width squared that are gathered for each block
FACTORINGS = 2  # of the widest Hessian, each about its width cubed
OVERHEAD = 1.1  # all that is not a matrix product
ELEMENTWISE_COST = 150  # measured: multiply-adds that take as long as masking, softmax and rounding of one score
PROBE_SIZE = {"cpu": 768, "cuda": 4096}  # of the product that is timed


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


@dataclass(frozen=True)
class Sizes:
    """The counts that an export's cost follows from. Tokens are those of this rank."""

    block: int  # weights in the largest block
    widest: int  # inputs of the layer that has most
    heads: int  # of the attention that has most
    table: int  # in the embedding, and as many in the head
    multiplied: int  # in all the blocks and the head
    trained: int  # that distillation tunes
    file: float  # bytes of all the quantized weights
    entry: int  # values that one token adds to the cache, over all layers
    sample_length: int
    sample_tokens: float  # of all the calibration samples
    fitted_tokens: float  # of those that the layers are fitted to
    gradient_tokens: int  # that loss gradients are taken on
    window: int  # tokens in the longest window of the check


def sizes_of(
    decoder: Decoder, plan: Plan, options: QuantizeOptions, solving: bool, window: int, sample_length: int
) -> Sizes:
    blocks = [sum(math.prod(layer.shape) for layer in weighted(block).values()) for block in decoder.blocks]
    table = decoder.config.vocab_size * decoder.config.dim
    samples = fitted_samples(plan, options) if solving else 0
    length = min(options.calibration.seq_length, decoder.context)
    return Sizes(
        block=max(blocks),
        widest=max(layer.shape[1] for layer in weighted(decoder.layers).values()),
        heads=max((attention.config.n_heads for attention in decoder.mixers(Attention)), default=0),
        table=table,
        multiplied=sum(blocks) + table,
        trained=sum(blocks) if options.solver.effort.distill and samples else 0,
        file=weight_bytes(decoder, plan),
        entry=decoder.state_size(1) - decoder.state_size(0),
        sample_length=sample_length,
        sample_tokens=samples * length / ranks.world(),
        fitted_tokens=min(samples, options.solver.effort.layer_samples or samples) * length / ranks.world(),
        gradient_tokens=min(samples, fisher_samples(options)) * length,
        window=window,
    )


def estimate(
    decoder: Decoder, plan: Plan, settings: Settings, solving: bool, window: int, sample_length: int
) -> Budget:
    """`window` is the length of the check's longest. `sample_length` is past the one asked for if a chat is."""
    target, output = settings.quantize.target, settings.output
    sizes = sizes_of(decoder, plan, settings.quantize, solving, window, sample_length)
    on_gpu, verifies = decoder.device.type == "cuda", output.lowers_for is not None and output.verifies
    observes = target is not None and target.static is not None
    on_device = [checking_memory(decoder, sizes, observes), *(solving_memory(decoder, sizes) if solving else ())]
    saving = 2 * sizes.file + FLOAT * sizes.table  # packed codes, their copy in the file, and packing a table
    on_host, seconds = [saving], duration(decoder, sizes, verifies)
    if output.lowers_for:
        cost = output.lowers_for.cost(decoder, sizes.file, verifies)
        on_host.append(cost.compiling_memory)
        seconds += cost.seconds
        if verifies:
            eager = verifying_memory(decoder, sizes)
            on_device.append(eager)
            on_host.append(cost.running_memory if on_gpu else cost.running_memory + eager)
    disk = disk_bytes(decoder, sizes, settings, solving)
    if on_gpu:
        return Budget(LIBRARIES + max(on_host), CUDA_CONTEXT + max(on_device), disk, seconds)
    return Budget(LIBRARIES + max(*on_host, *on_device), 0, disk, seconds)


def logit_bytes(decoder: Decoder, rows: int) -> int:
    return FLOAT * min(rows, decoder.context) * decoder.config.vocab_size


def score_bytes(scores: float) -> float:
    return SCORE_COPIES * FLOAT * scores


def solving_memory(decoder: Decoder, sizes: Sizes) -> list[float]:
    """For writing calibration text, fitting a block, reporting a stage's KL, and distilling."""
    dim, widest, tokens = decoder.config.dim, sizes.widest, sizes.fitted_tokens
    written_cache = HALF * sizes.entry * (sizes.sample_tokens + HELD_OUT * sizes.sample_length)
    writing = writer_bytes(decoder) + min(CACHE_BYTES[decoder.device.type], written_cache)
    fitting: float = BLOCK_BYTES * sizes.block
    if tokens:
        fitting += FLOAT * (HESSIAN_COPIES * widest**2 + WIDEST_COPIES * widest * dim)
        fitting += FLOAT * tokens * (STREAM_COPIES * dim + widest)
        fitting += GRADIENT_SCORE_COPIES * FLOAT * sizes.heads * sizes.sample_length**2
    reporting = STAGE_SCORE_LOGITS * logit_bytes(decoder, PROBE_TOKENS)
    batch = batch_size(int(sizes.sample_tokens) // sizes.sample_length) * sizes.sample_length
    kept = TRAINING_STREAMS * min(PASS_VALUES[decoder.device.type], batch * decoder.config.n_layers * dim)
    distilling = TRAINING_BYTES * sizes.trained + FLOAT * (sizes.table + kept) if sizes.trained else 0
    return [writing, fitting, reporting, distilling]


def checking_memory(decoder: Decoder, sizes: Sizes, observes: bool) -> float:
    """The float and the quantized model read a window, a piece at a time. Observing ranges is much the same."""
    observed = min(decoder.context, READ_TOKENS) if observes else 0
    tokens = max(sizes.window, observed)
    caches = 2 * FLOAT * sizes.entry * tokens
    scores = sizes.heads * min(PIECE, tokens) * tokens
    logits = FLOAT * PIECE * decoder.config.vocab_size  # in a short context too, where windows are read side by side
    return caches + score_bytes(scores) + CHECK_LOGITS * logits


def verifying_memory(decoder: Decoder, sizes: Sizes) -> float:
    """That of the eager model, which reads a whole context."""
    context = decoder.context
    return FLOAT * sizes.entry * context + score_bytes(min(SCORES, sizes.heads * min(PIECE, context) * context))


def disk_bytes(decoder: Decoder, sizes: Sizes, settings: Settings, solving: bool) -> float:
    """The steps that let a run go on, the checkpoint, and the programs."""
    config, codes = decoder.config, sizes.multiplied + sizes.table  # a byte each, until they are packed
    goal, output = settings.quantize.goal, settings.output
    solutions = 1 if goal is None else 3 if goal.kl else 2  # promoted layers are solved again
    steps: float = solutions * codes if solving else 0
    steps += SAVED_STREAMS * FLOAT * sizes.fitted_tokens * config.dim
    if sizes.gradient_tokens:  # each block's inputs, and the Fisher information of each of its layers
        groups = [spans for block in decoder.blocks for team in teams(block).values() for spans in row_groups(team)]
        fisher = sum(sum(map(height, spans)) ** 2 for spans in groups)
        steps += FLOAT * (fisher + config.n_layers * sizes.gradient_tokens * config.dim)
    checkpoint = {"packed": sizes.file, "int": codes, "fake": FAKE_BYTES * codes}[output.save_format]
    files = (2 if output.verifies else 1) if output.lowers_for else 0
    return steps * local_ranks() + checkpoint + files * PROGRAM_COPIES * sizes.file


def speed(device: torch.device, dtype: torch.dtype) -> float:
    """Multiply-adds a second, in the best of a few large products."""
    size, times = PROBE_SIZE[device.type], []
    x = torch.ones(size, size, device=device, dtype=dtype)
    for _ in range(3):
        began = time.perf_counter()
        linear(x, x)[0, 0].item()
        times.append(time.perf_counter() - began)
    return size**3 / min(times)


def duration(decoder: Decoder, sizes: Sizes, verifies: bool) -> float:
    """Counts multiply-adds, in the fast type and in float32, and divides by the speed of each."""
    config, device, tokens, context = decoder.config, decoder.device, sizes.fitted_tokens, decoder.context
    fast = sizes.multiplied * (SAMPLE_PASSES * tokens + GRADIENT_PASSES * sizes.gradient_tokens)
    fast += TRAINING_PASSES * sizes.trained * sizes.sample_tokens
    exact: float = sizes.multiplied * CHECKED_TOKENS
    if tokens:
        moments = tokens * (sizes.widest**2 + STREAM_MOMENTS * config.dim**2)
        exact += config.n_layers * (moments + FACTORINGS * sizes.widest**3)
    if verifies:  # the quantized and the float model each read a whole context
        exact += 2 * (sizes.multiplied - sizes.table) * context
        for attention in decoder.mixers(Attention):
            scores = attention.config.n_heads * context**2 / 2
            exact += 2 * scores * (2 * attention.config.head_dim + ELEMENTWISE_COST)
    return OVERHEAD * (fast / speed(device, fast_dtype(device)) + exact / speed(device, torch.float32))


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks.world() > 1 else 1


def free_memory() -> float:
    """What this process holds or could still get, within its container's limit."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free + LIBRARIES
    with suppress(OSError, ValueError):  # no such file, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def require(budget: Budget, device: torch.device, folder: Path, savings: Sequence[str] = ()) -> None:
    """`folder` holds the work, of which an earlier run may have done some. `savings` are the target's options."""
    options = ["a lower --max_seq_len", "--effort quick", "fewer --calibration_samples", *savings]
    smaller = f"Try {', '.join(options)}, or --eval-only"
    if budget.memory > (free := free_memory()):
        raise Refusal(
            f"This takes about {budget.memory / GIB:.1f} GiB of memory, and {free / GIB:.1f} is free. {smaller}."
        )
    if budget.gpu and budget.gpu > (
        free := torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved() + CUDA_CONTEXT
    ):
        raise Refusal(f"This takes about {budget.gpu / GIB:.1f} GiB on the GPU, which has {free / GIB:.1f}. {smaller}.")
    done = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) * local_ranks()
    if budget.disk > (free := shutil.disk_usage(folder).free + done):
        raise Refusal(
            f"This takes about {budget.disk / GIB:.1f} GiB of disk, and {free / GIB:.1f} is free. Give -o another disk."
        )
