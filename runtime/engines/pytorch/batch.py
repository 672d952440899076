"""Writes many sequences at once with an eager decoder, which costs little more than writing one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runtime.engines.engine import PIECE, Script
from runtime.model.decoder import Decoder
from runtime.system.progress import track


@torch.no_grad()
def write_batch(
    decoder: Decoder, scripts: Sequence[Script], prompts: Sequence[int], length: int, choose: Callable[[Tensor], Tensor]
) -> Tensor:
    """Tokens [rows, length]. Script i supplies its first `prompts[i]`, which are padded left and read together.

    A recurrent state would take in the padding. So there, only as many as the shortest prompt has are read together.
    """
    forced, device = max(prompts) if decoder.rewinds else min(prompts), decoder.device
    pads = torch.tensor([forced - count for count in prompts], device=device) if min(prompts) < forced else None
    tokens = torch.zeros(len(scripts), length, dtype=torch.long)
    for row, (script, count) in enumerate(zip(scripts, prompts, strict=True)):
        tokens[row, max(forced - count, 0) : forced] = torch.tensor([next(script) for _ in range(min(count, forced))])
    state, read = decoder.new_state(length), 0
    while forced - read > PIECE:  # a long prompt's attention scores would not fit in memory all at once
        decoder.hidden(tokens[:, read : read + PIECE].to(device), read, state, pads)
        read += PIECE
    running = dict(enumerate(scripts))
    for position in track(range(forced, length)):
        hidden = decoder.hidden(tokens[:, read:position].to(device), read, state, pads)
        chosen, read = choose(decoder.logits(hidden[:, -1])).tolist(), position
        for row, script in list(running.items()):
            try:
                chosen[row] = next(script) if position < prompts[row] else script.send(chosen[row])
            except StopIteration:
                del running[row]
        if not running:
            break
        tokens[:, position] = torch.tensor(chosen)
    return tokens
