"""Guesses a tree of next tokens, with no second model. `runtime/library/drafter.cpp` does the same on a phone.

The guesses come from what the model predicted before, after the same last one, two and three tokens. The export stores
that for its built-in calibration text (`runtime.model.draft_table`). The drafter adds the prompt, and the logits of
each node that is checked, whether or not it was accepted, as in Token Recycling (Luo et al., 2024).

For each context, n is the weight of all that was seen after it, and s[t] that of token t. A longer context is trusted
as far as it has been seen, and leaves the rest to the shorter ones (Witten-Bell smoothing):

    chance(t | context) = (s[t] + DOUBT * chance(t | the context less its first token)) / (n + DOUBT)

A node's chance is the product of those along its path. The tree is the likeliest nodes, which maximises the number of
tokens that a call is expected to accept.

That suits an NPU, which checks a whole tree for about the cost of one token. On a CPU each node adds to the cost, and
a draft is a chain of best guesses, which ends where one more would lower the expected tokens for each unit of time.
That needs true odds. So guesses are sorted into bands, by their chance and by the run of right guesses before them,
which shows that the model is copying something. Every guess is scored against the token that came, whether or not it
was drafted, and a band's odds are the running mean of its scores.
"""

import heapq
from collections.abc import Sequence

from torch import Tensor

from runtime.engines.engine import Tree
from runtime.model.draft_table import ORDER, Context, DraftTable, Followers, contexts_of, likely_tokens

DOUBT = 3.0
# What one sighting weighs, where one in the stored table weighs 1.
PROMPT_WEIGHT, ACCEPTED_WEIGHT, REJECTED_WEIGHT = 2.0, 4.0, 1.5

BANDS = 8
RUN = 4.0  # after this many right guesses, one is taken to miss half as often as its chance says
MEMORY = 16  # guesses over which a band's odds are averaged
LEAST_CHANCE = 0.3  # that a whole chain is accepted: a margin, since odds and costs are estimates


class TreeDrafter:
    def __init__(self, table: DraftTable, text: Sequence[int], cost: float = 0.0) -> None:
        """Each drafted token adds `cost` to a call that takes 1."""
        self.table, self.learnt, self.cost = table, dict[Context, Followers](), cost
        self.odds, self.run = [(band + 0.5) / BANDS for band in range(BANDS)], 0
        self.guesses: list[tuple[int, int]] = []  # a token and a band, for what follows each node of the latest chain
        self.recent: Context = ()  # the last tokens that the model has read
        self.contexts: list[Context] = []  # those that end at each node of the latest tree
        for token in text:
            self.learn(self.recent, {token: 1.0}, PROMPT_WEIGHT)
            self.recent = (*self.recent, token)[-ORDER:]

    def followers(self, context: Context) -> Followers:
        return self.learnt.get(context) or self.table.followers(context)

    def learn(self, recent: Context, shares: dict[int, float], weight: float) -> None:
        for context in contexts_of(recent):
            self.learnt[context] = self.followers(context).including(shares, weight)

    def chances(self, recent: Context) -> dict[int, float]:
        chances, left = dict[int, float](), 1.0
        for context in contexts_of(recent):
            seen, weights = self.followers(context)
            for token, weight in weights.items():
                chances[token] = chances.get(token, 0) + left * weight / (seen + DOUBT)
            left *= DOUBT / (seen + DOUBT)
        return chances

    def draft(self, token: int, width: int, depth: int) -> Tree:
        """Up to `width` nodes from `token`, and none more than `depth` below it."""
        if self.cost:
            return self.chain(token, min(width, depth + 1))
        tree, self.contexts = Tree([], []), []
        # For each node: minus its chance, so that the best is least; its parent, its token and its level.
        waiting = [(-1.0, -1, token, 0)]
        while waiting and len(tree.tokens) < width:
            minus_chance, parent, token, level = heapq.heappop(waiting)
            self.contexts.append((*(self.contexts[parent] if level else self.recent), token)[-ORDER:])
            tree.tokens.append(token)
            tree.parents.append(parent)
            for child, chance in self.chances(self.contexts[-1]).items() if level < depth else ():
                heapq.heappush(waiting, (minus_chance * chance, len(tree.tokens) - 1, child, level + 1))
        return tree

    def best_guess(self, recent: Context) -> tuple[int, int]:
        """A token and its band."""
        token, chance = max(self.chances(recent).items(), key=lambda entry: (entry[1], -entry[0]), default=(0, 0.0))
        miss = (1 - chance) / (1 + (self.run / RUN) ** 2)
        return token, min(int(BANDS * (1 - miss)), BANDS - 1)

    def chain(self, token: int, length: int) -> Tree:
        # The guesses up to the last accepted node were right, and `token` settles the next.
        for at, (guess, band) in enumerate(self.guesses, 1):
            right = at < len(self.guesses) or guess == token
            self.odds[band] += (right - self.odds[band]) / MEMORY
            self.run = self.run + 1 if right else 0
        tokens, self.contexts, self.guesses = [token], [(*self.recent, token)[-ORDER:]], []
        chance = expected = 1.0  # that all are accepted; and how many tokens the call gives
        while True:
            guess, band = self.best_guess(self.contexts[-1])
            self.guesses.append((guess, band))
            chance *= self.odds[band]
            break_even = self.cost * expected / (1 + self.cost * (len(tokens) - 1))
            if len(tokens) == length or chance <= max(break_even, LEAST_CHANCE):
                return Tree.chain(tokens)
            expected += chance
            tokens.append(guess)
            self.contexts.append((*self.contexts[-1], guess)[-ORDER:])

    def review(self, logits: Tensor, path: Sequence[int]) -> None:
        """Learn from the logits of the latest tree, of which the nodes on `path` were accepted."""
        self.recent, self.guesses = self.contexts[path[-1]], self.guesses[: len(path)]
        tokens, shares = (part.tolist() for part in likely_tokens(logits))
        for node, context in enumerate(self.contexts):
            weight = ACCEPTED_WEIGHT if node in path else REJECTED_WEIGHT
            self.learn(context, dict(zip(tokens[node], shares[node], strict=True)), weight)
