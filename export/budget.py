"""Estimates an export's memory, disk and time from the model's shape, and refuses what cannot fit.

The stages run one after another, so the peak memory is that of the largest. Each stage has a function here, which
adds up what it holds. A constant called measured was fitted to real exports; the rest follow from the code.
"""

import math
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from backends.qnn.shards import CONTEXT_LIMIT
from backends.qnn.target import SIDE_BY_SIDE
from eval.text import BUILT_IN
from export.calibration.samples import HELD_OUT
from export.calibration.self_written import CACHE_BYTES, writer_bytes
from export.precision import fast_dtype
from export.quantize.observers import READ_TOKENS
from export.quantize.stage_scores import PROBE_TOKENS
from export.recipe.modes import EFFORTS
from export.recipe.options import Recipe
from export.weights.fisher import WIDEST
from export.weights.plan import Plan, fitted_samples, weight_bytes
from runtime.engines.engine import PIECE, SCORES
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.model.products import linear
from runtime.system import ranks
from runtime.system.errors import Refusal

MIB, GIB = 2**20, 2**30
FLOAT, HALF = 4, 2  # bytes

# The longest context of each backend. The HTP's attention weights have 16 bits, and at its limit an even spread
# leaves each only two steps. ExecuTorch's CPU kernel counts a cache's bytes in an int32, which 32 heads of 128 fill.
LONGEST_CONTEXT = {"qnn": 32_768, "xnnpack": 131_072}

# Memory, measured.
LIBRARIES = 520 * MIB  # PyTorch, Transformers and the rest, in the main process
CUDA_CONTEXT = 800 * MIB  # on the GPU
QNN_LIBRARIES = 350 * MIB  # in each process that compiles or emulates
COMPILER_PER_WEIGHT = 6  # the compiler's forms of each weight that is multiplied, in each process
COMPILER_PER_TABLE_WEIGHT = 3  # of each that is only looked up
COMPILER_PER_SCORE = 2  # its schedule, for each attention score of a prefill call
EMULATOR_PER_FILE_BYTE = 4  # its file has the weights once for each method, and it loads a copy
WRITER_PER_FILE_BYTE = 3  # a file is held as its parts, as their serialized forms, and whole

# Memory, from the code.
LADDER_LOGITS = 8  # two models' logits, their logarithms, and the steps of KL between them
CHECK_LOGITS = 5  # two models' logits for this piece and the last, and the slabs that one is joined from
SCORE_COPIES = 4  # scores, masked scores, weights, and one of those being rounded
BLOCK_BYTES = 10  # for each weight of the block being solved: its source, its transformed form and its codes
HESSIAN_COPIES = 4  # of the widest layer's: itself, its damped and its reordered form, and its factor
WIDEST_COPIES = 6  # of that layer's matrix, while it is refitted and rounded
STREAM_COPIES = 7  # of the samples' residual stream: two models', before and after a branch, and what the fit reads
TRAINING_BYTES = 20  # for each distilled weight: its value, its gradient, Adam's two moments, and its rounded form

# Disk.
FAKE_BYTES = FLOAT + HALF  # for each weight of a fake checkpoint, which keeps the source beside it
SAVED_STREAMS = 4  # the two models' streams, for the finished block and the next
PROGRAM_COPIES = 2  # a program is on disk as its contexts, and whole

# Time. A pass costs one multiply-add for each weight and token.
SAMPLE_PASSES = 5  # writing a sample, and both models' passes to gather statistics and to go on
GRADIENT_PASSES, TRAINING_PASSES = 3, 4  # forward, forward again and backward; training adds the weights' gradients
CHECKED_TOKENS = 12_000  # read in float32 by the ladder, the ranges and the checks together
STREAM_MOMENTS = 8  # matrices of the stream's width squared that are gathered for each block
FACTORINGS = 2  # of the widest Hessian, each about its width cubed
OVERHEAD = 1.1  # all that is not a matrix product
ELEMENTWISE_COST = 150  # measured: multiply-adds that take as long as masking, softmax and rounding of one score
COMPILER_SECONDS, EMULATOR_SECONDS = 1.7e-7, 1.5e-7  # measured: for each byte of the file, and for each weight
PROBE_SIZE = {"cpu": 768, "cuda": 4096}  # of the product that is timed
CHARACTERS_PER_TOKEN = 4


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

    block: int  # weights in one block
    table: int  # in the embedding, and as many in the head
    multiplied: int  # in all the blocks and the head
    trained: int  # that distillation tunes
    file: float  # bytes of all the quantized weights
    entry: int  # values that one token adds to the cache, over all layers
    sample_length: int
    fitted_tokens: float  # that the weights are fitted to
    gradient_tokens: int  # that loss gradients are taken on
    window: int  # tokens in the longest window of the check


def sizes_of(decoder: Decoder, plan: Plan, recipe: Recipe, solving: bool) -> Sizes:
    config, effort = decoder.config, EFFORTS[recipe.effort]
    block = sum(math.prod(layer.shape) for layer in weighted(decoder.layers[0]).values())
    table = config.vocab_size * config.dim
    samples = fitted_samples(plan, recipe) if solving else 0
    length = min(recipe.calibration_seq_length, decoder.context)
    promotes = recipe.target_kl or recipe.target_size  # which takes gradients at any effort
    gradient_samples = min(samples, effort.gradient_samples or (samples if promotes else 0))
    return Sizes(
        block=block,
        table=table,
        multiplied=block * config.n_layers + table,
        trained=block * config.n_layers if effort.distill and samples else 0,
        file=weight_bytes(decoder, plan),
        entry=2 * config.n_layers * config.n_kv_heads * config.head_dim,
        sample_length=length,
        fitted_tokens=samples * length / ranks.world(),
        gradient_tokens=gradient_samples * length,
        window=min(decoder.context, Path(recipe.text or BUILT_IN).stat().st_size // CHARACTERS_PER_TOKEN),
    )


def require_context(context: int, recipe: Recipe) -> None:
    """With --eval-only too, since its checkpoint is meant to be lowered."""
    backend = recipe.scheme.backend
    if backend and context > LONGEST_CONTEXT[backend]:
        longest = LONGEST_CONTEXT[backend]
        raise Refusal(f"{backend.upper()} takes a context of at most {longest} tokens. Lower --max_seq_len to that.")


def estimate(decoder: Decoder, plan: Plan, recipe: Recipe, solving: bool) -> Budget:
    require_context(decoder.context, recipe)
    sizes = sizes_of(decoder, plan, recipe, solving)
    on_device = [checking_memory(decoder, sizes, recipe), *(solving_memory(decoder, sizes) if solving else ())]
    on_host = [
        2 * sizes.file + FLOAT * sizes.table
    ]  # saving: packed codes, their copy in the file, and packing a table
    if recipe.lowers:
        on_host.append(compiling_memory(decoder, sizes, recipe))
    if recipe.lowers and recipe.verify:
        eager, program = verifying_memory(decoder, sizes, recipe)
        on_device.append(eager)
        on_host.append(program if decoder.device.type == "cuda" else program + eager)
    disk, seconds = disk_bytes(decoder, sizes, recipe, solving), duration(decoder, sizes, recipe)
    if decoder.device.type == "cuda":
        return Budget(LIBRARIES + max(on_host), CUDA_CONTEXT + max(on_device), disk, seconds)
    return Budget(LIBRARIES + max(*on_host, *on_device), 0, disk, seconds)


def logit_bytes(decoder: Decoder, rows: int) -> int:
    return FLOAT * min(rows, decoder.context) * decoder.config.vocab_size


def score_bytes(scores: float) -> float:
    return SCORE_COPIES * FLOAT * scores


def solving_memory(decoder: Decoder, sizes: Sizes) -> list[float]:
    """For writing calibration text, fitting a block, reporting a stage's KL, and distilling."""
    dim, widest, tokens = decoder.config.dim, decoder.config.hidden_dim, sizes.fitted_tokens
    written_cache = HALF * sizes.entry * (tokens + HELD_OUT * sizes.sample_length)
    writing = writer_bytes(decoder) + min(CACHE_BYTES, written_cache)
    fitting: float = BLOCK_BYTES * sizes.block
    if tokens:
        fitting += FLOAT * (HESSIAN_COPIES * widest**2 + WIDEST_COPIES * widest * dim)
        fitting += FLOAT * tokens * (STREAM_COPIES * dim + widest)
    reporting = LADDER_LOGITS * logit_bytes(decoder, PROBE_TOKENS)
    distilling = TRAINING_BYTES * sizes.trained + FLOAT * sizes.table if sizes.trained else 0
    return [writing, fitting, reporting, distilling]


def checking_memory(decoder: Decoder, sizes: Sizes, recipe: Recipe) -> float:
    """The float and the quantized model read a window, a piece at a time. Observing ranges is much the same."""
    observed = min(decoder.context, READ_TOKENS) if recipe.scheme.backend == "qnn" else 0
    tokens = max(sizes.window, observed)
    caches = 2 * FLOAT * sizes.entry * tokens
    scores = decoder.config.n_heads * min(PIECE, tokens) * tokens
    return caches + score_bytes(scores) + CHECK_LOGITS * logit_bytes(decoder, PIECE)


def compiling_memory(decoder: Decoder, sizes: Sizes, recipe: Recipe) -> float:
    """QNN compiles a shard at a time. A small model's two files are compiled at once, each in its own process."""
    config, target, writing = decoder.config, recipe.target, WRITER_PER_FILE_BYTE * sizes.file
    if recipe.scheme.backend != "qnn" or target is None:
        return writing
    shards = recipe.shards or math.ceil(sizes.file / CONTEXT_LIMIT)
    scores = config.n_layers * config.n_heads * (target.chunk(decoder.context) or 1) * decoder.context
    weights = COMPILER_PER_WEIGHT * sizes.multiplied + COMPILER_PER_TABLE_WEIGHT * sizes.table
    compiling = (weights + COMPILER_PER_SCORE * scores) / shards
    two_files = recipe.verify and recipe.soc.shares_weights and recipe.has_prefill_graph
    processes = 2 if two_files and sizes.file < SIDE_BY_SIDE else 1
    return processes * (QNN_LIBRARIES + max(compiling, writing))


def verifying_memory(decoder: Decoder, sizes: Sizes, recipe: Recipe) -> tuple[float, float]:
    """That of the eager model, which reads a whole context, and that of the program."""
    config, context = decoder.config, decoder.context
    cache = sizes.entry * context
    eager = FLOAT * cache + score_bytes(min(SCORES, config.n_heads * min(PIECE, context) * context))
    if recipe.scheme.backend == "qnn":
        caches = 2 * HALF * cache  # the emulator's, and the copy that it passes in
        return eager, QNN_LIBRARIES + EMULATOR_PER_FILE_BYTE * sizes.file + caches
    # XNNPACK reads a whole context in one call: it holds the stream, queries and answers, and the MLP's products.
    activations = 2 * (config.dim + config.n_heads * config.head_dim + config.hidden_dim) * context
    return eager, 2 * sizes.file + FLOAT * (cache + activations)  # the file, and its weights packed for the kernels


def disk_bytes(decoder: Decoder, sizes: Sizes, recipe: Recipe, solving: bool) -> float:
    """The steps that let a run go on, the checkpoint, and the programs."""
    config, codes = decoder.config, sizes.multiplied + sizes.table  # a byte each, until they are packed
    solutions = 3 if recipe.target_kl else 2 if recipe.target_size else 1  # promoted layers are solved again
    steps: float = solutions * (codes + FLOAT * sizes.trained) if solving else 0
    steps += SAVED_STREAMS * FLOAT * sizes.fitted_tokens * config.dim
    if sizes.gradient_tokens:  # each block's inputs, and the Fisher information of each of its layers
        widths = [layer.shape[0] for layer in weighted(decoder.layers[0]).values()]
        fisher = sum(width**2 if width <= WIDEST else width for width in widths)
        steps += FLOAT * config.n_layers * (fisher + sizes.gradient_tokens * config.dim)
    checkpoint = {"packed": sizes.file, "int": codes, "fake": FAKE_BYTES * codes}[recipe.save_format]
    files = (2 if recipe.verify else 1) if recipe.lowers else 0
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


def duration(decoder: Decoder, sizes: Sizes, recipe: Recipe) -> float:
    """Counts multiply-adds, in the fast type and in float32, and divides by the speed of each."""
    config, device, tokens, context = decoder.config, decoder.device, sizes.fitted_tokens, decoder.context
    fast = sizes.multiplied * (SAMPLE_PASSES * tokens + GRADIENT_PASSES * sizes.gradient_tokens)
    fast += TRAINING_PASSES * sizes.trained * tokens
    exact: float = sizes.multiplied * CHECKED_TOKENS
    if tokens:
        moments = tokens * (config.hidden_dim**2 + STREAM_MOMENTS * config.dim**2)
        exact += config.n_layers * (moments + FACTORINGS * config.hidden_dim**3)
    if recipe.lowers and recipe.verify:  # the quantized and the float model each read a whole context
        scores = config.n_heads * context**2 / 2
        exact += 2 * config.n_layers * (sizes.block * context + scores * (2 * config.head_dim + ELEMENTWISE_COST))
    seconds = OVERHEAD * (fast / speed(device, fast_dtype(device)) + exact / speed(device, torch.float32))
    if recipe.lowers and recipe.scheme.backend == "qnn":
        seconds += sizes.file * COMPILER_SECONDS
        if recipe.verify:
            seconds += sizes.file * COMPILER_SECONDS + sizes.multiplied * EMULATOR_SECONDS
    return seconds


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
    smaller = "Try a lower --max_seq_len, --effort quick, fewer --calibration_samples, or --eval-only"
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
