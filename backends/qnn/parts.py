"""The parts of the decoder that are traced for QNN."""

import torch
from torch import Tensor

from runtime.model.decoder import Attend, Block, Decoder, View
from runtime.model.kv_cache import ConcatCache


class ByHead(Attend):
    """Attention one query head at a time. It computes the same, and its scores stay in the HTP's own memory."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._modules = attend._modules

    def forward(self, q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        group, heads = q.shape[1] // keys.shape[1], []
        for shared in range(keys.shape[1]):
            k, v = keys[:, shared : shared + 1], values[:, shared : shared + 1]
            for at in range(shared * group, (shared + 1) * group):
                heads.append(super().forward(q[:, at : at + 1], k, v, mask))
        return torch.cat(heads, 1)


def stem(decoder: Decoder, tokens: Tensor, mask: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    *window_mask, positions = rest
    return decoder.embed(tokens), *(part for view in decoder.look(positions, mask, *window_mask) for part in view)


def layer(block: Block, x: Tensor, keys: Tensor, values: Tensor, *view: Tensor) -> tuple[Tensor, ...]:
    # The runner copies cache bytes raw, so the past must have the encoding of the new entries.
    cache = ConcatCache(block.self_attn.key(keys), block.self_attn.value(values))
    return block(x, View(*view), cache), *cache.new
