"""What a model tends to predict after its last few tokens. Trees of drafts are guessed from this.

As stored, it is one int32 matrix with a row for each context, in sorted order:

    ORDER columns      the context's tokens, with -1 in front of a shorter one
    1 column           how often it was seen
    FOLLOWERS columns  token * SHARE_STEPS + share, for its likeliest followers, with shares from 0 to SHARE_STEPS - 1
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ORDER = 3  # tokens in the longest context
FOLLOWERS = 8
SHARE_STEPS = 256
BLOCK = 128  # of logits
# A draft is accepted if it is the token chosen, which is more often the likeliest than its probability says.
SHARPNESS = 2.0

Context = tuple[int, ...]


class Followers(NamedTuple):
    seen: float  # the weight of all that followed a context
    weights: dict[int, float]  # of the heaviest tokens among that

    def including(self, shares: Mapping[int, float], weight: float) -> Followers:
        """With one more sighting, which is spread over some tokens."""
        weights = dict(self.weights)
        for token, share in shares.items():
            weights[token] = weights.get(token, 0) + weight * share
        heaviest = sorted(weights.items(), key=lambda entry: (-entry[1], entry[0]))[:FOLLOWERS]
        return Followers(self.seen + weight, dict(heaviest))


NOTHING = Followers(0, {})


def contexts_of(recent: Context) -> Iterator[Context]:
    """Its last ORDER tokens, then each shorter end of those, down to none."""
    return (recent[start:] for start in range(max(len(recent) - ORDER, 0), len(recent) + 1))


def likely_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the FOLLOWERS likeliest tokens, and shares that add up to 1.

    They lie in the FOLLOWERS blocks with the greatest peaks, which are far quicker to find than to rank every token.
    """
    missing = -logits.shape[-1] % BLOCK
    blocks = (F.pad(logits, (0, missing), value=-torch.inf) if missing else logits).unflatten(-1, (-1, BLOCK))
    best = blocks.amax(-1).topk(min(FOLLOWERS, blocks.shape[-2])).indices
    top, places = blocks.gather(-2, best[..., None].expand(*best.shape, BLOCK)).flatten(-2).topk(FOLLOWERS)
    return best.gather(-1, places // BLOCK) * BLOCK + places % BLOCK, (SHARPNESS * top.float()).softmax(-1)


@dataclass(frozen=True, eq=False)
class DraftTable:
    rows: np.ndarray = field(default_factory=lambda: np.zeros((0, ORDER + 1 + FOLLOWERS), np.int32))

    @classmethod
    def of(cls, found: Mapping[Context, Followers]) -> DraftTable:
        def row(context: Context) -> list[int]:
            seen, weights = found[context]
            packed = [
                token * SHARE_STEPS + round(weight / seen * (SHARE_STEPS - 1)) for token, weight in weights.items()
            ]
            return [*[-1] * (ORDER - len(context)), *context, round(seen), *packed, *[0] * (FOLLOWERS - len(packed))]

        return cls(np.array(sorted(map(row, found)), np.int32)) if found else cls()

    @cached_property
    def places(self) -> dict[Context, int]:
        return {tuple(context): at for at, context in enumerate(self.rows[:, :ORDER].tolist())}

    def followers(self, context: Context) -> Followers:
        at = self.places.get((-1,) * (ORDER - len(context)) + context)
        if at is None:
            return NOTHING
        seen, *packed = self.rows[at, ORDER:].tolist()
        entries = (divmod(entry, SHARE_STEPS) for entry in packed)
        return Followers(seen, {token: seen * share / (SHARE_STEPS - 1) for token, share in entries if share})
