"""Faster, coarser arithmetic for the passes that write text, gather statistics or train. No reported figure uses it."""

from collections.abc import Callable

import torch
from torch import Tensor

from runtime.model.positions import PositionInputs

BATCH_TOKENS = 1024
CPU = torch.device("cpu")  # where solved weights rest


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the processor has instructions for it. Elsewhere it is slower than float32."""
    native = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def fast_layers(device: torch.device) -> torch.autocast:
    """Run the decoder's layers in the fast type. The residual stream stays float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)


def batched(function: Callable[..., Tensor], x: Tensor, positions: PositionInputs | None = None) -> Tensor:
    """`function` of samples [count, length, channels], a few at a time, in the fast type."""
    count = max(1, BATCH_TOKENS // x.shape[1])
    with fast_layers(x.device):
        if positions is None:
            return torch.cat([function(part) for part in x.split(count)])
        inputs = {start: positions.rows(slice(start, start + count)) for start in range(0, len(x), count)}
        result = torch.cat([function(x[start : start + count], own) for start, own in inputs.items()])
    if positions.shared:  # `function` may have filled it
        lent = (own.shared.entries for own in inputs.values() if own.shared)
        positions.shared.entries = tuple(map(torch.cat, zip(*lent, strict=True)))
    return result
