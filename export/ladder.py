"""The KL after each stage, on the start of the check text. It is reported, and never steers a choice."""

from functools import cached_property

import torch
from torch import Tensor

from eval.metrics import divergence
from export.work import Work, digest
from runtime.decoder import Decoder
from runtime.model import Model

PROBE_TOKENS = 512


class Ladder:
    def __init__(self, model: Model, window: list[int], work: Work) -> None:
        self.model, self.tokens = model, torch.tensor([window[:PROBE_TOKENS]], device=model.decoder.device)
        self.work = work.part("ladder", self.tokens)
        self.rungs: dict[str, float] = {}

    @cached_property
    def expected(self) -> Tensor:
        return self.logits(self.model.decoder)

    def logits(self, decoder: Decoder) -> Tensor:
        return decoder(self.tokens)[0, :, : len(self.model.tokenizer)].cpu()

    def add(self, name: str, decoder: Decoder) -> None:
        def measure() -> float:
            return divergence(self.expected, self.logits(decoder)).mean().item()

        self.rungs[name] = self.work.keep(digest(name), measure)
