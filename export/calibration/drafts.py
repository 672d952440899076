"""Fills the table from which drafts are guessed, with the float model's predictions on calibration text."""

from collections import Counter, defaultdict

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


@collective
def draft_table(model: Model, samples: Tensor) -> DraftTable:
    """The table ships, and spells out phrases of `samples`. So those must never be the user's."""
    decoder, length = model.decoder, samples.shape[1]
    batches = samples[: max(1, TABLE_TOKENS // length)].split(max(1, BATCH_TOKENS // length))
    predictions = {}
    for index, batch in track(own_share(list(enumerate(batches)))):
        with fast_layers(decoder.device):
            rows = decoder.hidden(batch.to(decoder.device)).flatten(0, 1).split(LOGIT_ROWS)
            parts = [likely_tokens(decoder.logits(part)[:, : len(model.tokenizer)]) for part in rows]
        predictions[index] = [torch.cat(part).tolist() for part in zip(*parts, strict=True)]
    predictions = {index: found for each in collectives.all_gather(predictions) for index, found in each.items()}

    seen, sums = Counter[Context](), defaultdict[Context, Counter[int]](Counter)
    for index, batch in enumerate(batches):
        recents = (tuple(text[max(0, end - ORDER) : end]) for text in batch.tolist() for end in range(1, length + 1))
        for recent, tokens, shares in zip(recents, *predictions[index], strict=True):
            for context in contexts_of(recent):
                seen[context] += 1
                sums[context].update(dict(zip(tokens, shares, strict=True)))
    kept = [key for key, count in seen.items() if count > 1 or len(key) < 2]  # a phrase seen once predicts no better
    return DraftTable.of({key: Followers(seen[key], dict(sums[key].most_common(FOLLOWERS))) for key in kept})
