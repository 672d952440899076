"""Faster, coarser arithmetic for the passes that only gather statistics. No reported figure uses it."""

import torch


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the processor has instructions for it. Elsewhere it is slower than float32."""
    native = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def fast_layers(device: torch.device) -> torch.autocast:
    """Run the decoder's layers in the fast type. The residual stream stays float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=fast_dtype(device) == torch.bfloat16)
