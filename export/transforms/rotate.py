"""Folds rotations into the weights. They spread outliers over all channels, at no cost on the phone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from export.transforms.norms import readers
from runtime.model.decoder import Attention, Block, Decoder
from runtime.model.layers import frozen
from runtime.model.products import linear


def random_rotation(size: int, generator: torch.Generator) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=generator)).Q


@torch.no_grad()
def stream_rotation(decoder: Decoder, generator: torch.Generator) -> Tensor:
    """A random rotation, but one that spreads the attention sink evenly over the channels, all with one sign.

    The sink sets the range of the residual stream. Laid flat, it needs about a sixth of the range.
    """
    config, device = decoder.config, decoder.device
    rotation = random_rotation(config.dim, generator).to(device)
    x = decoder.embed(torch.randint(config.vocab_size, (16, 1), generator=generator).to(device))
    firsts = []
    for block, view in zip(decoder.blocks, decoder.views(1), strict=True):
        x = block(x, view)
        firsts.append(x.mean((0, 1)))
    sink = F.normalize(max(firsts, key=lambda first: first.norm().item()) @ rotation, dim=0)
    mirror = F.normalize(sink - config.dim**-0.5, dim=0)
    return rotation - 2 * torch.outer(rotation @ mirror, mirror)


def rotate_stream(block: Block, rotation: Tensor) -> None:
    """Make the residual stream `x @ rotation`. The norms must have been folded."""
    inverse = rotation.T.contiguous()
    for reader in (layer for _, layers in readers(block) for layer in layers):
        reader.assign(linear(reader.weight, inverse))
    for writer in (block.self_attn.o_proj, block.mlp.down_proj):
        writer.assign(linear(inverse, writer.weight.T))
        if writer.bias is not None:
            writer.bias = frozen(writer.bias @ rotation)


def mix_values(attention: Attention, bases: Tensor) -> None:
    """Make each value head `bases[head] @ v`, for invertible bases [K, D, D], and undo that in the output."""
    v, o = attention.v_proj, attention.o_proj
    heads, dim, _ = bases.shape
    v.assign((bases @ v.weight.reshape(heads, dim, -1)).flatten(0, 1))
    if v.bias is not None:
        v.bias = frozen((bases @ v.bias.reshape(heads, dim, 1)).flatten())
    columns = o.weight.reshape(len(o.weight), heads, -1, dim)
    o.assign(torch.einsum("okgd,kde->okge", columns, bases.inverse()).flatten(1))
