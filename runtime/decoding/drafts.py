"""Guesses the next tokens by finding the latest ones earlier in the text (prompt lookup).

Every guess is scored against the token that came, whether or not the model was asked to check it. So the
odds are learnt for nothing, and a draft is made only as long as those odds pay for.
"""

from collections.abc import Sequence

from torch import Tensor

from runtime.engines.engine import Tree

ORDERS = (4, 3, 2)  # lengths of the phrases that are looked up
ODDS = (0.25, 0.55, 0.8, 0.92)  # at the outset, that a match of 2-3, 4-7, 8-15 or more tokens goes on
MEMORY = 8  # guesses over which the odds are averaged
LEAST_CHANCE = 0.3  # a margin for odds and costs that are only estimates


class NoDrafts:
    def draft(self, token: int, width: int, depth: int) -> Tree:
        return Tree.chain([token])

    def review(self, logits: Tensor, path: Sequence[int]) -> None:
        pass


class Lookup:
    def __init__(self, text: Sequence[int], cost: float) -> None:
        """Each drafted token adds `cost` to a call that takes 1."""
        self.text, self.odds, self.cost = list(text), list(ODDS), cost
        self.guesses: list[int] = []  # the latest draft
        # For each phrase, where the text went on after its latest use.
        self.after = {tuple(text[end - n : end]): end for n in ORDERS for end in range(n, len(text))}
        self.source = self.matched = 0  # the `matched` tokens before `source` equal the latest ones

    @staticmethod
    def band(matched: int) -> int:
        return min(matched.bit_length() - 2, len(ODDS) - 1)

    def append(self, token: int) -> None:
        text = self.text
        if self.matched:
            right, band = text[self.source] == token, self.band(self.matched)
            self.odds[band] += (right - self.odds[band]) / MEMORY
            self.source, self.matched = self.source + 1, self.matched + 1 if right else 0
        for n in ORDERS:
            self.after[tuple(text[-n:])] = len(text)
        text.append(token)
        for n in ORDERS:
            if self.matched < n <= len(text) and (source := self.after.get(tuple(text[-n:]))):
                self.source, self.matched = source, n

    def draft(self, token: int, width: int, depth: int) -> Tree:
        """`token`, and the guess that promises the most tokens for its time."""
        self.append(token)
        draft: list[int] = []
        self.guesses = draft
        cost, most = self.cost, min(width - 1, depth)
        chance = expected = 1.0
        while self.matched and len(draft) < most:
            chance *= self.odds[self.band(self.matched + len(draft))]
            if chance <= max(LEAST_CHANCE, cost * expected / (1 + cost * len(draft))):
                break
            expected += chance
            draft.append(self.text[self.source + len(draft) % (len(self.text) - self.source)])  # a loop goes round
        return Tree.chain([token, *draft])

    def review(self, logits: Tensor, path: Sequence[int]) -> None:
        for token in self.guesses[: len(path) - 1]:
            self.append(token)
