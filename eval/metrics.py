"""Perplexity, and agreement with a reference model."""

from collections.abc import Sequence
from itertools import chain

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


def standard_error(stretches: Tensor) -> float | None:
    """Of the mean KL, from the tokens and the summed KL of each stretch [stretches, 2].

    Neighbouring tokens err alike, so a stretch counts as one sample (the method of batch means).
    """
    tokens, kl = stretches.T
    if len(stretches) < 2:
        return None
    deviations = kl - tokens * kl.sum() / tokens.sum()
    return ((len(stretches) * deviations.var()).sqrt() / tokens.sum()).item()


def as_score(stretches: Tensor, has_reference: bool, by_position: bool) -> Score:
    """From a row for each stretch: its place in its window, and then the figures of `summed`."""
    places, sums = stretches[:, 0].long(), stretches[:, 1:]
    count = int(sums[:, 0].sum())
    _, loss, reference_loss, kl, top1 = (sums.sum(0) / count).tolist()
    if not has_reference:
        return Score(count, perplexity(loss))
    profile = (places.bincount(sums[:, 3]) / places.bincount(sums[:, 0])).tolist() if by_position else None
    error = standard_error(sums[:, [0, 3]])
    return Score(count, perplexity(loss), perplexity(reference_loss), kl, top1, profile, error)


@collective
def score_all(
    engines: Sequence[Engine],
    windows: Sequence[Sequence[int]],
    reference: Engine | None = None,
    vocabulary: int | None = None,
    skip: Sequence[int] | None = None,
) -> list[Score]:
    """Score each token of each window but its first, or but the first `skip[i]` of window i.

    Models are compared on the first `vocabulary` logits, since rows beyond the tokenizer's are padding.
    """
    models = [*engines, reference] if reference else engines
    found: list[list[list[float]]] = [[] for _ in engines]
    whole = all(model.ranks == 1 for model in models)  # then each rank can score its own windows
    for index, window in track(own_share(list(enumerate(windows))) if whole else enumerate(windows)):
        for model in models:
            model.rewind()
        for start in range(0, len(window) - 1, PIECE):
            targets = torch.tensor(window[start + 1 : start + 1 + PIECE])
            piece = window[start : start + len(targets)]
            expected = reference.feed(piece) if reference else None
            for engine, stretches in zip(engines, found, strict=True):
                logits = engine.feed(piece)
                for row in range(max(0, skip[index] - 1 - start) if skip else 0, len(targets), ROWS):
                    rows = slice(row, row + ROWS)
                    sums = summed(logits[rows], None if expected is None else expected[rows], targets[rows], vocabulary)
                    stretches.append([(start + row) // ROWS, *sums.tolist()])
    if whole:
        found = [list(chain(*parts)) for parts in zip(*collectives.all_gather(found), strict=True)]
    return [as_score(torch.tensor(each, dtype=torch.float64), reference is not None, not skip) for each in found]


@collective
def score(
    engine: Engine,
    windows: Sequence[Sequence[int]],
    reference: Engine | None = None,
    vocabulary: int | None = None,
    skip: Sequence[int] | None = None,
) -> Score:
    return score_all([engine], windows, reference, vocabulary, skip)[0]
