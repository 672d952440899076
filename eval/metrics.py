"""Perplexity, and agreement with a reference model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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


def summed(logits: Tensor, expected: Tensor | None, targets: Tensor, vocabulary: int | None) -> Tensor:
    """Over these rows: the tokens, the two models' losses, KL, and agreements on the top token."""
    figures = [len(targets), surprise(logits, targets).item(), 0, 0, 0]
    if expected is not None:
        p, q = expected[:, :vocabulary], logits[:, :vocabulary].to(expected.device)
        agreed = (p.argmax(-1) == q.argmax(-1)).sum()
        figures[2:] = surprise(expected, targets).item(), divergence(p, q).sum().item(), agreed.item()
    return torch.tensor(figures, dtype=torch.float64)


@collective
def score_each(engine: Engine, windows: Sequence[Sequence[int]], reference: Engine, vocabulary: int) -> list[Score]:
    """A score for each of many short windows. They are read side by side, so that weights are unpacked less often."""
    batches: list[list[int]] = []
    for index in sorted(range(len(windows)), key=lambda index: -len(windows[index])):
        if not batches or (len(batches[-1]) + 1) * len(windows[batches[-1][0]]) > PIECE:
            batches.append([])
        batches[-1].append(index)
    sums = torch.zeros(len(windows), 5, dtype=torch.float64)
    for batch in track(own_share(batches)):
        # No token sees those after it, so the filler at a shorter window's end changes nothing.
        tokens = pad_sequence([torch.tensor(windows[index]) for index in batch], batch_first=True)
        logits, expected = engine.logits(tokens[:, :-1]), reference.logits(tokens[:, :-1])
        for row, index in enumerate(batch):
            count = len(windows[index]) - 1
            for start in range(0, count, ROWS):
                at = slice(start, min(start + ROWS, count))
                sums[index] += summed(logits[row, at], expected[row, at], tokens[row, 1:][at], vocabulary)
        del logits, expected  # before the next batch's are made
    return [
        Score(int(count), perplexity(loss / count), perplexity(reference_loss / count), kl / count, agreed / count)
        for count, loss, reference_loss, kl, agreed in torch.stack(collectives.all_gather(sums)).sum(0).tolist()
    ]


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
                expected_rows = None if expected is None else expected[rows]
                sums[(start + row) // ROWS] += summed(logits[rows], expected_rows, targets[rows], vocabulary)
    sums = torch.stack(collectives.all_gather(sums)).sum(0) if whole else sums
    count = int(sums[:, 0].sum())
    _, loss, reference_loss, kl, top1 = (sums.sum(0) / count).tolist()
    if reference is None:
        return Score(count, perplexity(loss))
    by_position = None if skip else (sums[:, 3] / sums[:, 0]).tolist()
    return Score(count, perplexity(loss), perplexity(reference_loss), kl, top1, by_position)
