"""Has the model write its own calibration text, as prose, as code and in its chat template."""

import math
import random

import torch
from torch import Tensor

from export.calibration import prompts
from export.precision import CPU, fast_dtype
from export.solvers import rtn
from runtime.decoding.sampling import pick
from runtime.engines.engine import Script
from runtime.engines.pytorch.batch import write_batch
from runtime.engines.pytorch.packed import pack
from runtime.model import activations
from runtime.model.decoder import Decoder
from runtime.model.layers import DENSE_BYTES, dense_bytes, densify, slabs, weighted
from runtime.model.model import Model, fork
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.shares import even_batches
from runtime.tokenizer.tokenizer import Tokenizer

KINDS = ("prose", "chat", "any", "prose", "code", "prose", "chat", "any")
CACHE_BYTES = 2**31  # bounds the batch
GPU_BYTES, GROUP = 6e9, 64
PACKING = 3.2  # how much smaller than bfloat16 such groups and an 8-bit embedding are


def opening(kind: str, tokenizer: Tokenizer, rng: random.Random) -> list[int]:
    if kind == "chat" and tokenizer.can_chat:
        return tokenizer.encode_chat([{"role": "user", "content": prompts.fill(prompts.QUESTIONS, rng)}])
    if kind == "any":  # text can start anywhere, and its first token becomes the attention sink
        return [*tokenizer.prefix, int(len(tokenizer) * rng.random() ** 3)]  # low ids are the common tokens
    return tokenizer.prefix + tokenizer.encode(prompts.fill(prompts.CODE if kind == "code" else prompts.PROSE, rng))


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
            grid = Grid(8) if layer is writer.embed_tokens else Grid(4, math.gcd(layer.shape[1], GROUP))
            parts = [rtn.solve(layer.matrix(rows), grid).to(CPU) for rows in slabs(layer.shape, decoder.device)]
            layer.quantize(QuantizedWeight.stacked(parts))
        pack(writer, decoder.device, dtype)
    elif copies(decoder):
        densify(writer, dtype)
    return writer


@collective
def write_samples(model: Model, count: int, length: int, seed: int) -> Tensor:
    """Tokens [count, length], sampled at temperature 1. A text that ends is followed by a new one.

    Each row has its own random numbers, so it does not matter which rank or batch writes it.
    """
    tokenizer, writer = model.tokenizer, fast_writer(model.decoder)
    uniforms = torch.rand(count, length, generator=torch.Generator().manual_seed(seed))

    def script(row: int) -> Script:
        kind, rng = KINDS[row % len(KINDS)], random.Random(f"{seed} {row}")
        while True:
            for token in opening(kind, tokenizer, rng):
                drawn = yield token
            while drawn not in tokenizer.stop_ids:
                drawn = yield drawn
            if kind == "chat":
                yield drawn

    def write(rows: Tensor) -> Tensor:
        columns = iter(uniforms[rows].T)

        def choose(logits: Tensor) -> Tensor:
            return pick(logits[:, : len(tokenizer)].softmax(-1, torch.float32), next(columns))

        return write_batch(writer, [script(row) for row in rows.tolist()], [1] * len(rows), length, choose)

    row_bytes = writer.state_size(length) * writer.norm.weight.itemsize
    return torch.cat(collectives.parallel_map(write, even_batches(count, max(1, CACHE_BYTES // row_bytes))))
