"""Guesses a tree of next tokens, with no second model. `runtime/runner/drafter.cpp` does the same on a phone.

The guesses come from what the model predicted before, after the same last one, two and three tokens. The export stores
that for its built-in calibration text (`runtime.model.draft_table`). The drafter adds the prompt, and the logits of
each node that is checked, whether or not it was accepted, as in Token Recycling (Luo et al., 2024).

For each context, n is the weight of all that was seen after it, and s[t] that of token t. A longer context is trusted
as far as it has been seen, and leaves the rest to the shorter ones (Witten-Bell smoothing):

    chance(t | context) = (s[t] + DOUBT * chance(t | the context less its first token)) / (n + DOUBT)

A node's chance is the product of those along its path. The tree is the likeliest nodes, which maximises the number of
tokens that a call is expected to accept.
"""

import heapq
from collections.abc import Sequence

from torch import Tensor

from runtime.engines.engine import Tree
from runtime.model.draft_table import ORDER, Context, DraftTable, Followers, contexts_of, likely_tokens

DOUBT = 3.0
# What one sighting weighs, where one in the stored table weighs 1.
PROMPT_WEIGHT, ACCEPTED_WEIGHT, REJECTED_WEIGHT = 2.0, 4.0, 1.5


class TreeDrafter:
    def __init__(self, table: DraftTable, text: Sequence[int]) -> None:
        self.table, self.learnt = table, dict[Context, Followers]()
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

    def review(self, logits: Tensor, path: Sequence[int]) -> None:
        """Learn from the logits of the latest tree, of which the nodes on `path` were accepted."""
        tokens, shares = (part.tolist() for part in likely_tokens(logits))
        for node, context in enumerate(self.contexts):
            weight = ACCEPTED_WEIGHT if node in path else REJECTED_WEIGHT
            self.learn(context, dict(zip(tokens[node], shares[node], strict=True)), weight)
        self.recent = self.contexts[path[-1]]
