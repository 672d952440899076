"""Perplexity, and agreement with a reference model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.engines.engine import PIECE, Engine
from runtime.records.scores import Score
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

ROWS = 32  # logits are reduced this many rows at a time, to stay in the processor's cache


def perplexity(loss: float) -> float:
    """Of a mean loss in nats. A broken model's is past what a float holds, and so is infinite."""
    return torch.tensor(loss, dtype=torch.float64).exp().item()


def divergence(reference: Tensor, logits: Tensor) -> Tensor:
    """KL from the reference to the model, for each row of logits."""
    p, q = reference.log_softmax(-1), logits.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


def surprise(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits, targets.to(logits.device), reduction="sum")


@collective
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
    # For each stretch of positions: tokens, the two models' losses, KL, and agreements.
    sums = torch.zeros(-(-(max(map(len, windows)) - 1) // ROWS), 5, dtype=torch.float64)
    whole = all(model.ranks == 1 for model in (engine, reference) if model)  # then each rank can score its own windows
    for index, window in track(own_share(list(enumerate(windows))) if whole else enumerate(windows)):
        for model in filter(None, (engine, reference)):
            model.rewind()
        for start in range(0, len(window) - 1, PIECE):
            targets = torch.tensor(window[start + 1 : start + 1 + PIECE])
            piece = window[start : start + len(targets)]
            logits, expected = engine.feed(piece), reference.feed(piece) if reference else None
            for row in range(max(0, skip[index] - 1 - start) if skip else 0, len(targets), ROWS):
                rows = slice(row, row + ROWS)
                figures = [len(targets[rows]), surprise(logits[rows], targets[rows]).item(), 0, 0, 0]
                if expected is not None:
                    p, q = expected[rows, :vocabulary], logits[rows, :vocabulary].to(expected.device)
                    agreed, theirs = (p.argmax(-1) == q.argmax(-1)).sum(), surprise(expected[rows], targets[rows])
                    figures[2:] = theirs.item(), divergence(p, q).sum().item(), agreed.item()
                sums[(start + row) // ROWS] += torch.tensor(figures, dtype=torch.float64)
    sums = torch.stack(collectives.all_gather(sums)).sum(0) if whole else sums
    count = int(sums[:, 0].sum())
    _, loss, reference_loss, kl, top1 = (sums.sum(0) / count).tolist()
    if reference is None:
        return Score(count, perplexity(loss))
    by_position = None if skip else (sums[:, 3] / sums[:, 0]).tolist()
    return Score(count, perplexity(loss), perplexity(reference_loss), kl, top1, by_position)
