"""Rewrites of the float model that keep its logits and make it easier to quantize. Each is folded into the weights.

| file | rewrite | applies to |
| --- | --- | --- |
| norms.py | move each norm's gain into its readers | every branch |
| rotate.py | rotate the residual stream | every branch |
| values.py | change each value head's basis | attention |
| balance.py | even out the sizes of the readers' columns, and of the writer's | every branch; most mixers |
| keys.py | even out the key channels | attention |

A mixer that none of these names gets the rewrites for every branch, and no others. Nor does an attention whose
cache other layers read.

Rotating the stream moves the last norm's gain into the head, which then differs from the embedding. So where one table
must serve as both, the stream is not rotated, and the head and its norm stay as they are.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from export.transforms.balance import balance_readers, balance_writer, column_sizes
from export.transforms.keys import key_spans, scale_keys
from export.transforms.norms import fold_norm
from export.transforms.rotate import random_rotation, rotate_stream, stream_rotation
from export.transforms.values import balance_values
from runtime.model.attention import Attention
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.model.layers import ALL, densify, frozen
from runtime.model.model import fork
from runtime.model.norm import RMSNorm
from runtime.model.products import linear

HEAD_ROWS = 8192  # enough to size the head's columns

# What the transforms draw or measure: "stream", and for each attention, "values.BLOCK.BRANCH" and "keys.BLOCK.BRANCH".
Choices = dict[str, Tensor]


def choose(decoder: Decoder, samples: Tensor, seed: int, tied: bool = False) -> Choices:
    generator, choices = torch.Generator().manual_seed(seed), Choices()
    branches = {f"{index}.{x.name}": x for index, block in enumerate(decoder.blocks) for x in block.branches}
    if not tied and not any(branch.has_out_norm for branch in branches.values()):
        choices["stream"] = stream_rotation(decoder, generator).cpu()
    spans = key_spans(decoder, samples)
    for name, branch in branches.items():
        if isinstance(branch.mixer, Attention) and not (branch.mixer.config.lends or branch.mixer.config.borrows):
            config = branch.mixer.config
            rotations = [random_rotation(config.head_dim, generator) for _ in range(config.n_kv_heads)]
            choices[f"values.{name}"] = torch.stack(rotations)
            choices[f"keys.{name}"] = spans[branch.mixer].sizes(config.rope).cpu()
    return choices


@dataclass(frozen=True)
class Transformed:
    """The rewritten model, computed from the source a part at a time. With no choices, it is the source."""

    source: Decoder
    choices: Choices
    tied: bool = False  # the head must stay the embedding

    @property
    def steps(self) -> list[str]:
        if not self.choices:
            return []
        untied = ["untied the head"] if self.source.config.tied and not self.tied else []
        stream = [] if self.rotation is None else ["rotated the residual stream"]
        return [*untied, "folded the norms", *stream, "rotated the values", "balanced the columns and the keys"]

    @property
    def skipped(self) -> list[str]:
        if self.choices and self.tied:
            return ["skipped the stream's rotation, so that the head stays tied to the embedding"]
        if self.choices and self.rotation is None:
            return ["skipped the stream's rotation, which cannot pass the gains of the output norms"]
        return []

    @cached_property
    def rotation(self) -> Tensor | None:
        return self.choices["stream"].to(self.source.device) if "stream" in self.choices else None

    def rotated(self, x: Tensor) -> Tensor:
        """A value of the source's residual stream, in this model's."""
        return x if self.rotation is None else linear(x, self.rotation.T.contiguous())

    def unrotated(self, x: Tensor) -> Tensor:
        return x if self.rotation is None else linear(x, self.rotation)

    def embedding(self, rows: slice = ALL) -> Tensor:
        return self.rotated(self.source.embed_tokens.matrix(rows))

    def block(self, index: int) -> Block:
        """In float32, on the device."""
        block, device = fork(list(self.source.blocks)[index]), self.source.device
        densify(block)
        for branch in block.branches if self.choices else ():
            mixer, name = branch.mixer, f"{index}.{branch.name}"
            has_own_cache = f"keys.{name}" in self.choices
            fold_norm(branch)
            if self.rotation is not None:
                rotate_stream(branch, self.rotation)
            if isinstance(mixer, Attention) and has_own_cache:
                balance_values(mixer, self.choices[f"values.{name}"].to(device))
            balance_writer(mixer)
            balance_readers(branch)
            if isinstance(mixer, Attention) and has_own_cache:
                scale_keys(mixer, self.choices[f"keys.{name}"].to(device))
        return block

    @property
    def rewrites_head(self) -> bool:
        return bool(self.choices) and not self.tied

    def folded_head(self, rows: slice) -> Tensor:
        return self.rotated(self.source.lm_head.matrix(rows) * self.source.norm.weight)

    @cached_property
    def norm(self) -> RMSNorm:
        """The last one. Its gain takes the sizes of the head's columns, as `balance_readers` does for a branch."""
        norm = fork(self.source.norm)
        if self.rewrites_head:
            spread = slice(None, None, -(-self.source.config.vocab_size // HEAD_ROWS))
            norm.weight = frozen(column_sizes([self.folded_head(spread)]))
        return norm

    def head(self, rows: slice = ALL) -> Tensor:
        return self.folded_head(rows) / self.norm.weight if self.rewrites_head else self.source.lm_head.matrix(rows)
