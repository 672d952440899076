"""Fills the table from which drafts are guessed, with the float model's predictions on calibration text."""

from collections import Counter, defaultdict
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from export.precision import BATCH_TOKENS, fast_layers
from runtime.model.draft_table import FOLLOWERS, ORDER, Context, DraftTable, Followers, contexts_of, likely_tokens
from runtime.model.model import Model
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

TABLE_TOKENS = 32_768  # the most that are read. They add about 0.6 MB to the phone's file
LOGIT_ROWS = 128  # computed at once


class Read(NamedTuple):
    """Samples that the float model has been through already."""

    total: int  # so many of the first
    streams: Tensor  # after the last block, of this rank's share of those


def own_batches(samples: Tensor, read: Read | None) -> list[tuple[Tensor, Tensor | None]]:
    """This rank's, each with its streams before the head, if those are known."""
    size, done = max(1, BATCH_TOKENS // samples.shape[1]), min(read.total, len(samples)) if read else 0
    batches: list[tuple[Tensor, Tensor | None]] = []
    if read:
        known = own_share(samples[:done])
        batches += zip(known.split(size), read.streams[: len(known)].split(size), strict=True)
    return batches + own_share([(samples[at : at + size], None) for at in range(done, len(samples), size)])


@collective
def draft_table(model: Model, samples: Tensor, read: Read | None = None) -> DraftTable:
    """The table ships, and spells out phrases of `samples`. So those must never be the user's."""
    decoder, length = model.decoder, samples.shape[1]
    predictions: list[tuple[Any, ...]] = []  # a text, and for each of its positions some tokens and their shares
    with fast_layers(decoder.device):
        for batch, known in track(own_batches(samples[: max(1, TABLE_TOKENS // length)], read)):
            streams = decoder.hidden(batch.to(decoder.device)) if known is None else known
            rows = streams.flatten(0, 1).split(LOGIT_ROWS)
            parts = [likely_tokens(decoder.logits(part)[:, : len(model.tokenizer)]) for part in rows]
            found = (torch.cat(part).view(len(batch), length, -1).tolist() for part in zip(*parts, strict=True))
            predictions += zip(batch.tolist(), *found, strict=True)

    seen, sums = Counter[Context](), defaultdict[Context, Counter[int]](Counter)
    for text, *predicted in sorted(chain.from_iterable(collectives.all_gather(predictions))):
        for end, (tokens, shares) in enumerate(zip(*predicted, strict=True), 1):
            for context in contexts_of(tuple(text[max(0, end - ORDER) : end])):
                seen[context] += 1
                sums[context].update(dict(zip(tokens, shares, strict=True)))
    kept = [key for key, count in seen.items() if count > 1 or len(key) < 2]  # a phrase seen once predicts no better
    return DraftTable.of({key: Followers(seen[key], dict(sums[key].most_common(FOLLOWERS))) for key in kept})
