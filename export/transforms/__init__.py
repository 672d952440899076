"""Rewrites of the float model that keep its logits and make it easier to quantize."""

import torch

from export.transforms.balance import balance_columns, balance_values
from export.transforms.norms import fold_norms, untie
from export.transforms.rotate import rotate_stream, stream_rotation
from runtime.decoder import Decoder


def transform(decoder: Decoder, seed: int) -> list[str]:
    """Apply them all, in place, and return a line for each."""
    generator = torch.Generator().manual_seed(seed)
    done = []
    if decoder.config.tied:
        untie(decoder)
        done.append("untied the head")
    fold_norms(decoder)
    done.append("folded the norms")
    if decoder.config.family.out_norms:
        done.append("skipped the stream's rotation, which cannot pass the gains of the output norms")
    else:
        rotate_stream(decoder, stream_rotation(decoder, generator))
        done.append("rotated the residual stream")
    balance_values(decoder, generator)
    balance_columns(decoder)
    return [*done, "rotated the values", "balanced the columns"]
