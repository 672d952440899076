"""Has the model write its own calibration text, as prose, as code and in its chat template."""

import random

import torch
from torch import Tensor

from export import prompts
from export.precision import fast_dtype
from runtime import activations
from runtime.batch import Script, write_batch
from runtime.layers import densify
from runtime.model import Model, fork
from runtime.sampling import draw
from runtime.tokenizer import Tokenizer

KINDS = ("prose", "chat", "any", "prose", "code", "prose", "chat", "any")
CACHE_BYTES = 2**30  # bounds the batch


def opening(kind: str, tokenizer: Tokenizer, rng: random.Random) -> list[int]:
    if kind == "chat" and tokenizer.can_chat:
        return tokenizer.encode_chat([{"role": "user", "content": prompts.fill(prompts.QUESTIONS, rng)}])
    if kind == "any":  # text can start anywhere, and its first token becomes the attention sink
        return [*tokenizer.prefix, int(len(tokenizer) * rng.random() ** 3)]  # low ids are the common tokens
    return tokenizer.prefix + tokenizer.encode(prompts.fill(prompts.CODE if kind == "code" else prompts.PROSE, rng))


def write_samples(model: Model, count: int, length: int, seed: int) -> Tensor:
    """Tokens [count, length], sampled at temperature 1. A text that ends is followed by a new one."""
    tokenizer, config = model.tokenizer, model.decoder.config
    writer, dtype = fork(model.decoder), fast_dtype(model.decoder.norm.weight.device)
    activations.clear(writer)
    densify(writer, dtype)
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def script(kind: str) -> Script:
        while True:
            for token in opening(kind, tokenizer, rng):
                drawn = yield token
            while drawn not in tokenizer.stop_ids:
                drawn = yield drawn
            if kind == "chat":
                yield drawn

    def choose(logits: Tensor) -> Tensor:
        return draw(logits[:, : len(tokenizer)].softmax(-1, torch.float32), generator)

    row_bytes = 2 * config.n_layers * config.n_kv_heads * config.head_dim * length * dtype.itemsize
    batches = torch.arange(count).tensor_split(-(-count // max(1, CACHE_BYTES // row_bytes)))
    scripts = ([script(KINDS[row % len(KINDS)]) for row in rows] for rows in batches)
    return torch.cat([write_batch(writer, batch, [1] * len(batch), length, choose) for batch in scripts])
