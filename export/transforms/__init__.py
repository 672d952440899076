"""Rewrites of the float model that keep its logits and make it easier to quantize."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from export.transforms.balance import balance_columns, balance_values, column_sizes
from export.transforms.keys import key_sizes, scale_keys
from export.transforms.norms import fold_norms
from export.transforms.rotate import random_rotation, rotate_stream, stream_rotation
from runtime.model.decoder import Block, Decoder, Norm
from runtime.model.layers import ALL, densify, frozen
from runtime.model.model import fork
from runtime.model.products import linear

HEAD_ROWS = 8192  # enough to size the head's columns


def choose(decoder: Decoder, samples: Tensor, seed: int) -> dict[str, Tensor]:
    """All that the transforms draw or measure."""
    config, generator = decoder.config, torch.Generator().manual_seed(seed)
    choices = {} if config.family.out_norms else {"stream": stream_rotation(decoder, generator).cpu()}
    rotations = [random_rotation(config.head_dim, generator) for _ in range(config.n_layers * config.n_kv_heads)]
    choices["values"] = torch.stack(rotations).unflatten(0, (config.n_layers, -1))
    return choices | {"keys": key_sizes(decoder, samples).cpu()}


@dataclass(frozen=True)
class Transformed:
    """The rewritten model, computed from the source a part at a time. With no choices, it is the source."""

    source: Decoder
    choices: dict[str, Tensor]

    @property
    def steps(self) -> list[str]:
        if not self.choices:
            return []
        untied = ["untied the head"] if self.source.config.tied else []
        stream = [] if self.rotation is None else ["rotated the residual stream"]
        return [*untied, "folded the norms", *stream, "rotated the values", "balanced the columns"]

    @property
    def skipped(self) -> list[str]:
        if self.choices and self.rotation is None:
            return ["skipped the stream's rotation, which cannot pass the gains of the output norms"]
        return []

    @cached_property
    def rotation(self) -> Tensor | None:
        return self.choices["stream"].to(self.source.device) if "stream" in self.choices else None

    def rotated(self, x: Tensor) -> Tensor:
        """A value of the source's residual stream, in this model's."""
        return x if self.rotation is None else linear(x, self.rotation.T.contiguous())

    def embedding(self, rows: slice = ALL) -> Tensor:
        return self.rotated(self.source.embed_tokens.matrix(rows))

    def block(self, index: int) -> Block:
        """In float32, on the device."""
        block = fork(list(self.source.blocks)[index])
        densify(block)
        if self.choices:
            fold_norms(block)
            if self.rotation is not None:
                rotate_stream(block, self.rotation)
            balance_values(block.self_attn, self.choices["values"][index].to(self.source.device))
            balance_columns(block)
            scale_keys(block.self_attn, self.choices["keys"][index].to(self.source.device))
        return block

    def folded_head(self, rows: slice) -> Tensor:
        return self.rotated(self.source.lm_head.matrix(rows) * self.source.norm.weight)

    @cached_property
    def norm(self) -> Norm:
        norm = fork(self.source.norm)
        if self.choices:
            spread = slice(None, None, -(-self.source.config.vocab_size // HEAD_ROWS))
            norm.weight = frozen(column_sizes([self.folded_head(spread)]))
        return norm

    def head(self, rows: slice = ALL) -> Tensor:
        return self.folded_head(rows) / self.norm.weight if self.choices else self.source.lm_head.matrix(rows)
