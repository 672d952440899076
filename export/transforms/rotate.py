"""Rotates the residual stream, which spreads its outliers over all channels (QuaRot; Ashkboos et al., 2024).

With R [dim, dim] orthogonal, the stream x becomes x R. A reader's W [out, dim] becomes W R, which undoes that, and a
writer's W [dim, in] becomes R^T W. The logits stay as they were, and the phone does no more work.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.model.block import Branch
from runtime.model.decoder import Decoder
from runtime.model.layers import frozen
from runtime.model.products import linear

SINK_SAMPLES = 16  # random ones, each the start of a text, whose mean shows the attention sink's direction


def random_rotation(size: int, generator: torch.Generator) -> Tensor:
    """The orthogonal factor of a Gaussian matrix."""
    return torch.linalg.qr(torch.randn(size, size, generator=generator)).Q


@torch.no_grad()
def sink_direction(decoder: Decoder, generator: torch.Generator) -> Tensor:
    """The stream [dim] of a text's first token, at the depth where it is longest."""
    tokens = torch.randint(decoder.config.vocab_size, (SINK_SAMPLES, 1), generator=generator)
    (x, inputs), by_depth = decoder.enter(tokens.to(decoder.device)), []
    for block, positions in zip(decoder.blocks, inputs, strict=True):
        x = block(x, positions)
        by_depth.append(x.mean((0, 1)))
    return max(by_depth, key=lambda stream: stream.norm().item())


def stream_rotation(decoder: Decoder, generator: torch.Generator) -> Tensor:
    """A random rotation, but one that spreads the attention sink evenly over the channels, all with one sign.

    The sink sets the range of the residual stream. Laid flat, it needs about a sixth of the range. So the random
    rotation is followed by the Householder reflection I - 2 n n^T, where n is the unit vector along sink - flat.
    That takes the sink's direction to flat = (1, ..., 1) / sqrt(dim).
    """
    dim = decoder.config.dim
    rotation = random_rotation(dim, generator).to(decoder.device)
    sink = F.normalize(sink_direction(decoder, generator) @ rotation, dim=0)
    normal = F.normalize(sink - dim**-0.5, dim=0)
    return rotation - 2 * torch.outer(rotation @ normal, normal)


def rotate_stream(branch: Branch, rotation: Tensor) -> None:
    """The branch's norm must have been folded, and it must have no out norm."""
    inverse, writer = rotation.T.contiguous(), branch.mixer.writer
    for reader in branch.mixer.readers:
        reader.assign(linear(reader.weight, inverse))
    writer.assign(linear(inverse, writer.weight.T))
    if writer.bias is not None:
        writer.bias = frozen(writer.bias @ rotation)
