"""Writes many sequences at once with an eager decoder, which costs little more than writing one."""

from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from runtime.cache import BufferCache
from runtime.decoder import Decoder
from runtime.progress import track

# Yields each token of a row. It is sent the model's choice, and may yield that or a token of its own, or end.
Script = Generator[int, int, None]


@torch.no_grad()
def write_batch(
    decoder: Decoder, scripts: Sequence[Script], length: int, choose: Callable[[Tensor], Tensor], forced: int = 1
) -> Tensor:
    """Tokens [rows, length]. The scripts supply the first `forced` themselves, and those are read in one call."""
    tokens = torch.zeros(len(scripts), length, dtype=torch.long)
    tokens[:, :forced] = torch.tensor([[next(script) for _ in range(forced)] for script in scripts])
    caches, read = [BufferCache(length) for _ in decoder.layers], 0
    running = dict(enumerate(scripts))
    for position in track(range(forced, length)):
        hidden = decoder.hidden(tokens[:, read:position].to(decoder.norm.weight.device), read, caches)
        chosen, read = choose(decoder.logits(hidden[:, -1])).tolist(), position
        for row, script in list(running.items()):
            try:
                chosen[row] = script.send(chosen[row])
            except StopIteration:
                del running[row]
        if not running:
            break
        tokens[:, position] = torch.tensor(chosen)
    return tokens
