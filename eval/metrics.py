"""Perplexity, and agreement with a reference model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from runtime import ranks
from runtime.engine import PIECE, Engine
from runtime.progress import track

ROWS = 32  # logits are reduced this many rows at a time, to stay in the processor's cache


@dataclass(frozen=True)
class Score:
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # from the reference to the model, in nats per token
    top1: float | None = None


def divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """KL from the reference to the model, for each row of logits."""
    p, q = reference.log_softmax(-1), logits.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


def surprise(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, targets.to(logits.device), reduction="sum")


def score(
    engine: Engine,
    windows: Sequence[Sequence[int]],
    reference: Engine | None = None,
    vocabulary: int | None = None,
    skip: Sequence[int] | None = None,
) -> Score:
    """Score each token of each window but its first, or but the first `skip[i]` of window i.

    Models are compared on the first `vocabulary` logits, since rows beyond the tokenizer's are padding.
    """
    count, loss, reference_loss, kl, agreed = 0, 0.0, 0.0, 0.0, 0
    whole = all(model.ranks == 1 for model in (engine, reference) if model)  # then each rank can score its own windows
    for index, window in track(ranks.mine(list(enumerate(windows))) if whole else enumerate(windows)):
        for model in filter(None, (engine, reference)):
            model.rewind()
        for start in range(0, len(window) - 1, PIECE):
            targets = torch.tensor(window[start + 1 : start + 1 + PIECE])
            piece = window[start : start + len(targets)]
            logits, expected = engine.feed(piece), reference.feed(piece) if reference else None
            for row in range(max(0, skip[index] - 1 - start) if skip else 0, len(targets), ROWS):
                rows = slice(row, row + ROWS)
                count += len(targets[rows])
                loss += surprise(logits[rows], targets[rows]).item()
                if expected is not None:
                    reference_loss += surprise(expected[rows], targets[rows]).item()
                    p, q = expected[rows, :vocabulary], logits[rows, :vocabulary].to(expected.device)
                    kl += divergence(p, q).sum().item()
                    agreed += int((p.argmax(-1) == q.argmax(-1)).sum())
    if whole:
        sums = zip(*ranks.gathered((count, loss, reference_loss, kl, agreed)), strict=True)
        count, loss, reference_loss, kl, agreed = map(sum, sums)
    if reference is None:
        return Score(count, math.exp(loss / count))
    return Score(count, math.exp(loss / count), math.exp(reference_loss / count), kl / count, agreed / count)
