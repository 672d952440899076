"""Compares the tokens that a phone chose with those that the eager model would."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from runtime.engines.engine import Engine
from runtime.system.errors import CheckFailed

TOLERANCE = 0.25  # nats per token. Rounding swaps only near ties; a broken program loses whole nats


@dataclass(frozen=True)
class Agreement:
    matches: int
    tokens: int
    shortfall: float  # mean log-probability of the eager model's choice, less that of the phone's

    def require(self) -> None:
        if not self.shortfall <= TOLERANCE:
            raise CheckFailed(
                f"The phone does not match the eager model: its tokens are {self.shortfall:.2f} nats less likely, "
                f"where {TOLERANCE} is allowed.\nCheck that the runner and the libraries are those in docs/phones.md."
            )


def compare(eager: Engine, prompt: Sequence[int], tokens: Sequence[int]) -> Agreement:
    """The eager model reads the phone's own tokens, so one early difference does not spoil the rest."""
    logits = eager.logits(torch.tensor([[*prompt, *tokens[:-1]]]))[0, -len(tokens) :]
    gaps = logits.amax(-1) - logits[range(len(tokens)), list(tokens)]
    return Agreement(int((gaps == 0).sum()), len(tokens), float(gaps.mean()))
