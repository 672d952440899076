"""Has the model write its own calibration text, as prose, as code and in its chat template."""

import random
from collections import deque

import torch
from torch import Tensor

from export import prompts
from export.precision import fast_dtype
from runtime.cache import BufferCache
from runtime.layers import frozen
from runtime.model import Model, fork
from runtime.progress import track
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


@torch.no_grad()
def write_samples(model: Model, count: int, length: int, seed: int) -> Tensor:
    """Tokens [count, length], sampled at temperature 1. A text that ends is followed by a new one."""
    tokenizer, config, device = model.tokenizer, model.decoder.config, model.decoder.norm.weight.device
    writer, dtype = fork(model.decoder), fast_dtype(device)
    for module in writer.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, frozen(parameter.to(dtype)))
    writer.positions.to(dtype)
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    row_bytes = 2 * config.n_layers * config.n_kv_heads * config.head_dim * length * dtype.itemsize
    batches = torch.arange(count).tensor_split(-(-count // max(1, CACHE_BYTES // row_bytes)))
    samples = torch.empty(count, length, dtype=torch.long)
    for rows, position in track((rows, position) for rows in batches for position in range(length)):
        if position == 0:
            kinds = [KINDS[row % len(KINDS)] for row in rows]
            scripts = [deque(opening(kind, tokenizer, rng)) for kind in kinds]
            caches, drawn = [BufferCache(length) for _ in writer.layers], [0] * len(rows)
        else:
            logits = writer(samples[rows, position - 1, None].to(device), position - 1, caches)
            drawn = draw(logits[:, 0, : len(tokenizer)].softmax(-1, torch.float32), generator).tolist()
        for index, (kind, script) in enumerate(zip(kinds, scripts, strict=True)):
            if script:
                drawn[index] = script.popleft()
            elif drawn[index] in tokenizer.stop_ids:
                script.extend(opening(kind, tokenizer, rng))
                if kind != "chat":
                    drawn[index] = script.popleft()
        samples[rows, position] = torch.tensor(drawn)
    return samples
