"""The KL after each stage, on the start of the check text. It is reported, and never steers a choice."""

import copy
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from eval.metrics import divergence
from export.workspace.steps import Work
from runtime.checkpoint.digests import digest
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.model import Model
from runtime.system.marks import collective

PROBE_TOKENS, LAYER_TOKENS = 512, 96


class StageScores:
    def __init__(self, model: Model, window: list[int], work: Work) -> None:
        self.model, self.tokens = model, torch.tensor([window[:PROBE_TOKENS]], device=model.decoder.device)
        self.work = work.part("scores", self.tokens)
        self.by_stage: dict[str, float] = {}

    def continued(self, work: Work) -> StageScores:
        """The same list, whose further entries depend on what `work` does."""
        later = copy.copy(self)
        later.work = work.part("scores", self.tokens)
        return later

    @cached_property
    def expected(self) -> Tensor:
        return self.logits(self.model.decoder)

    def logits(self, decoder: Decoder) -> Tensor:
        return decoder(self.tokens)[0, :, : len(self.model.tokenizer)].cpu()

    @collective
    def add(self, name: str, decoder: Decoder) -> None:
        def measure() -> float:
            return divergence(self.expected, self.logits(decoder)).mean().item()

        self.by_stage[name] = self.work.keep(digest(name), measure)

    @collective
    def by_layer(self, decoder: Decoder, rotated: Callable[[Tensor], Tensor]) -> list[float]:
        """After each layer, the median token's error as a share of its stream's length.

        `rotated` puts the source's stream in our basis. The median passes over sinks, whose streams we scale down.
        """

        def streams(model: Decoder) -> list[Tensor]:
            seen: list[Tensor] = []
            with watching(dict.fromkeys(model.blocks, seen.append)):
                model.hidden(self.tokens[:, :LAYER_TOKENS])
            return seen

        def measure() -> list[float]:
            pairs = zip(map(rotated, streams(self.model.decoder)), streams(decoder), strict=True)
            return [((rounded - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item() for exact, rounded in pairs]

        return self.work.keep("layers", measure)
