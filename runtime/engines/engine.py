"""The calls that every runnable model answers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, Self

import torch
from torch import Tensor

from runtime.model.draft_table import DraftTable
from runtime.system.errors import Refusal

PIECE = 512  # tokens fed at once, which bounds the memory of logits and attention scores
EMULATOR = "on the emulator, which is far slower than a phone"

# Takes each new branch's parent among the last call's branches, and its token. Gives logits [branches, vocabulary].
Branches = Callable[[Sequence[int], Sequence[int]], Tensor]
# Yields each token of a text. It is sent the model's choice, and may yield that or a token of its own, or end.
Script = Generator[int, int]


class Tree(NamedTuple):
    """Tokens to try at once. The first follows the text, and each other one follows its parent, an earlier one."""

    tokens: list[int]
    parents: list[int]  # -1 for the first

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> Tree:
        return cls(list(tokens), list(range(-1, len(tokens) - 1)))

    def child(self, parent: int, token: int) -> int | None:
        return next((node for node, pair in enumerate(zip(*self, strict=True)) if pair == (token, parent)), None)


class Engine(ABC):
    """Reads one sequence, piece by piece, and keeps its cache between the pieces."""

    context: int
    position: int = 0
    held: tuple[int, ...] = ()  # the tokens in the cache
    # How far it can go back from the furthest token that it has read; None if any distance. A ring holds only the
    # latest tokens, and a recurrent state cannot go back at all. To go further, the text is read again from its start.
    reach: int | None = None
    furthest: int = 0
    label: str  # where it runs
    # What each further token adds to a one-token call. At 1, drafts cannot pay. At 0 they are trees, else chains.
    draft_cost: float = 1.0
    longest_draft: int = 15
    drafts: DraftTable = DraftTable()
    forced_method: str | None = None  # for verification: the one method of a program that calls must go to
    decode_calls: int = 0  # of `try_tree`, so far
    ranks: int = 1  # processes that each hold a part of the model, and must all make every call
    seconds: float = 0.0  # spent inside the model so far

    def feed(self, tokens: Sequence[int]) -> Tensor:
        """Float logits [len(tokens), vocabulary] for tokens that follow those fed so far."""
        return self.advance(self.run, tokens)

    def read(self, tokens: Sequence[int]) -> Tensor:
        """Feed any number of tokens, for the logits [vocabulary] of the last alone."""
        for start in range(0, len(tokens), PIECE):
            logits = self.advance(self.run_last, tokens[start : start + PIECE])
        return logits

    def advance(self, run: Callable[[Sequence[int]], Tensor], tokens: Sequence[int]) -> Tensor:
        with self.calling(len(tokens)):
            logits = run(tokens)
        self.position += len(tokens)
        self.held += tuple(tokens)
        return logits

    @contextmanager
    def calling(self, count: int) -> Iterator[None]:
        """Around a call of the model that goes `count` positions on."""
        if self.position + count > self.context:
            raise Refusal(f"{self.position + count} tokens do not fit the context of {self.context}.")
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began
        self.furthest = max(self.furthest, self.position + count)

    def reaches(self, position: int) -> bool:
        """Whether it can go back there without reading anything again."""
        return position == 0 or self.reach is None or self.furthest - position <= self.reach

    def rewind(self, position: int = 0) -> None:
        """Forget all but the first `position` tokens."""
        kept = self.held[:position]
        if position and self.reaches(position):
            self.position, self.held = position, kept
            return
        self.position, self.held, self.furthest = 0, (), 0
        if kept:
            self.take_in(kept)

    def take_in(self, tokens: Sequence[int]) -> None:
        """Feed any number of tokens, only for the state that they leave."""
        self.read(tokens)

    @property
    def tree_width(self) -> int:
        """How many nodes a tree may have at this position."""
        return self.longest_draft + 1

    def try_tree(self, tree: Tree) -> Tensor:
        """The logits after each node. `keep` must come next."""
        with self.calling(len(tree.tokens)):
            logits = self.run_tree(tree)
        self.decode_calls += 1
        return logits

    def keep(self, tree: Tree, path: Sequence[int]) -> None:
        """Take these nodes of the tree that was tried, from its first down, as the next tokens of the text."""
        self.position += len(path)
        self.held += tuple(tree.tokens[node] for node in path)

    def seek(self, position: int, source: Engine) -> None:
        """Go back, or on, to a position in the text that `source` has read."""
        if position <= self.position:
            self.rewind(position if self.reaches(position) else 0)
        if position > self.position:
            self.fill(position, source)

    def fill(self, end: int, source: Engine) -> None:
        """Cache the text of `source` up to `end`. A slow engine copies its entries instead of computing them."""
        self.take_in(source.held[self.position : end])

    def reuse(self, sequence: Sequence[int]) -> Sequence[int]:
        """Keep the start that the cache shares with `sequence`. Returns the rest, which has at least its last token."""
        shared = min(self.position, len(sequence) - 1)
        shared = next((at for at in range(shared) if self.held[at] != sequence[at]), shared)
        self.rewind(shared if self.reaches(shared) else 0)
        return sequence[self.position :]

    def branch(self) -> Branches:
        """Continue what was fed in several ways at once. With one cache, each is read again from where it parts."""
        sequences = [self.held]

        def step(parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
            sequences[:] = [(*sequences[parent], token) for parent, token in zip(parents, tokens, strict=True)]
            logits = {sequence: self.read(self.reuse(sequence)).clone() for sequence in sorted(sequences)}
            return torch.stack([logits[sequence] for sequence in sequences])

        return step

    def logits(self, batch: Tensor) -> Tensor:
        """Logits [B, N, vocabulary] for whole sequences [B, N], each from an empty cache."""
        rows = []
        for row in batch.tolist():
            self.rewind()
            rows.append(self.feed(row))
        return torch.stack(rows)

    def write(self, scripts: Sequence[Script], prompts: Sequence[int], length: int, vocabulary: int) -> None:
        """Run each script greedily from an empty cache. Script i supplies its first `prompts[i]` tokens itself."""
        for script, forced in zip(scripts, prompts, strict=True):
            self.rewind()
            tokens = [next(script) for _ in range(forced)]
            with suppress(StopIteration):
                while self.position + len(tokens) < length:
                    tokens = [script.send(int(self.read(tokens)[:vocabulary].argmax()))]

    @abstractmethod
    def run(self, tokens: Sequence[int]) -> Tensor: ...

    def run_last(self, tokens: Sequence[int]) -> Tensor:
        return self.run(tokens)[-1]

    def run_tree(self, tree: Tree) -> Tensor:
        return self.run(tree.tokens)

    def close(self) -> None:  # noqa: B027 - only engines with a process of their own have work to do
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ProgramEngine(Engine):
    """Runs a compiled program."""

    @abstractmethod
    def disturbed(self, layers: Sequence[int], slots: range) -> AbstractContextManager[None]:
        """Inside, these cache entries hold large wrong values, which change the logits of any call that sees them."""
