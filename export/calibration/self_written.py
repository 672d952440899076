"""Has the model write calibration text: prose, answers, and more text like the built-in passages and chats."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from export.calibration.mix import Kind
from export.calibration.openings import Openings
from export.precision import CPU, fast_dtype
from export.solvers import rtn
from runtime.decoding.sampling import pick
from runtime.engines.engine import Script
from runtime.engines.pytorch.batch import write_batch
from runtime.engines.pytorch.packed import pack
from runtime.model import activations
from runtime.model.decoder import Decoder
from runtime.model.layers import DENSE_BYTES, SLAB, Embedding, dense_bytes, densify, slabs, weighted
from runtime.model.model import Model, fork
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.shares import even_batches

CACHE_BYTES = {"cpu": 2**31, "cuda": 2**33}  # bounds the batch
GPU_BYTES, GROUP = 6e9, 64
PACKING = 3.2  # how much smaller than bfloat16 such groups and an 8-bit embedding are


def packs(decoder: Decoder) -> bool:
    """A GPU writes far faster with weights that it holds. A model too big for that is rounded to 4 bits."""
    return decoder.device.type == "cuda" and dense_bytes(decoder, fast_dtype(decoder.device)) > GPU_BYTES


def copies(decoder: Decoder) -> bool:
    """Whether it gets a copy of the weights in the fast type. On a CPU, a big model is converted as it is used."""
    return decoder.device.type == "cuda" or dense_bytes(decoder, fast_dtype(decoder.device)) <= DENSE_BYTES


def writer_bytes(decoder: Decoder) -> float:
    return copies(decoder) * dense_bytes(decoder, fast_dtype(decoder.device)) / (PACKING if packs(decoder) else 1)


def fast_writer(decoder: Decoder) -> Decoder:
    writer, dtype = fork(decoder), fast_dtype(decoder.device)
    activations.clear(writer)
    if packs(decoder):
        for layer in weighted(writer).values():
            grid = Grid(8) if isinstance(layer, Embedding) else Grid(4, math.gcd(layer.shape[1], GROUP))
            parts = [rtn.solve(layer.matrix(rows), grid).to(CPU) for rows in slabs(layer.shape, SLAB["cuda"])]
            layer.quantize(QuantizedWeight.stacked(parts))
        pack(writer, decoder.device, dtype)
    elif copies(decoder):
        densify(writer, dtype)
    return writer


@collective
def write_samples(model: Model, kinds: Sequence[Kind], length: int, seed: int) -> Tensor:
    """Tokens [kinds, length], sampled at temperature 1. A text that ends is followed by a new one.

    Each row has its own random numbers, so it does not matter which rank or batch writes it.
    """
    tokenizer, writer = model.tokenizer, fast_writer(model.decoder)
    count, openings = len(kinds), {kind: Openings(kind, tokenizer, length) for kind in set(kinds)}
    uniforms = torch.rand(count, length, generator=torch.Generator().manual_seed(seed))

    def script(row: int) -> Script:
        rng = random.Random(f"{seed} {row}")
        while True:
            opening, is_chat = openings[kinds[row]].draw(rng)
            for token in opening:
                drawn = yield token
            while drawn not in tokenizer.stop_ids:
                drawn = yield drawn
            if is_chat:
                yield drawn

    def write(rows: Tensor) -> Tensor:
        columns = iter(uniforms[rows].T)

        def choose(logits: Tensor) -> Tensor:
            return pick(logits[:, : len(tokenizer)].softmax(-1, torch.float32), next(columns))

        return write_batch(writer, [script(row) for row in rows.tolist()], [1] * len(rows), length, choose)

    row_bytes = writer.state_size(length) * writer.norm.weight.itemsize
    batches = even_batches(count, max(1, CACHE_BYTES[writer.device.type] // row_bytes))
    return torch.cat(collectives.parallel_map(write, batches))
