"""The calls that every runnable model answers, and the eager model's answers to them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Self

import torch
from torch import Tensor

from runtime.engines.pytorch.batch import Script, write_batch
from runtime.model.activations import are_rounded
from runtime.model.decoder import Decoder
from runtime.model.kv_cache import BufferCache
from runtime.model.layers import DENSE_BYTES, Linear, dense_bytes, densify
from runtime.model.model import fork
from runtime.system.errors import Refusal

PIECE = 512  # tokens fed at once, which bounds the memory of logits and attention scores
SCORES = 2**26  # the most attention scores in one piece of a text that fills a long context
EMULATOR = "on the emulator, which is far slower than a phone"

# Takes each new branch's parent among the last call's branches, and its token. Gives logits [branches, vocabulary].
Branches = Callable[[Sequence[int], Sequence[int]], Tensor]


class Engine(ABC):
    """Reads one sequence, piece by piece, and keeps its cache between the pieces."""

    context: int
    position: int = 0
    held: tuple[int, ...] = ()  # the tokens in the cache
    label: str  # where it runs
    draft_cost: float = 1.0  # what each further token adds to a one-token call; at 1, speculation cannot pay
    longest_draft: int = 15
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
        if self.position + len(tokens) > self.context:
            raise Refusal(f"{self.position + len(tokens)} tokens do not fit the context of {self.context}.")
        began = time.perf_counter()
        logits = run(tokens)
        self.seconds += time.perf_counter() - began
        self.position += len(tokens)
        self.held += tuple(tokens)
        return logits

    def rewind(self, position: int = 0) -> None:
        """Forget all but the first `position` tokens."""
        self.position, self.held = position, self.held[:position]

    def seek(self, position: int, source: "EagerEngine") -> None:
        """Go back, or on, to a position in the text that `source` has read."""
        if position <= self.position:
            self.rewind(position)
        else:
            self.fill(position, source)

    def fill(self, end: int, source: "EagerEngine") -> None:
        """Cache the text of `source` up to `end`. A slow engine copies its entries instead of computing them."""
        self.read(source.held[self.position : end])

    def reuse(self, sequence: Sequence[int]) -> Sequence[int]:
        """Keep the start that the cache shares with `sequence`. Returns the rest, which has at least its last token."""
        shared = min(self.position, len(sequence) - 1)
        self.rewind(next((at for at in range(shared) if self.held[at] != sequence[at]), shared))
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


class EagerEngine(Engine):
    copies = 1  # of the sequence, computed side by side, to time a batch

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.context = decoder, decoder.context
        self.caches = [BufferCache(self.context) for _ in decoder.layers]
        self.label = f"in eager mode on {self.device}"
        if not are_rounded(decoder):  # rounded activations magnify the last bits, in which a wider call differs
            self.draft_cost = 0.15

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    def run(self, tokens: Sequence[int]) -> Tensor:
        return self.finished(self.compute(tokens, slice(None)))

    def run_last(self, tokens: Sequence[int]) -> Tensor:
        return self.finished(self.compute(tokens, slice(-1, None))[0])

    def finished(self, logits: Tensor) -> Tensor:
        if logits.is_cuda:  # else the GPU's time would be counted outside the model
            torch.cuda.synchronize(logits.device)
        return logits.float()

    @torch.no_grad()
    def compute(self, tokens: Sequence[int], wanted: slice) -> Tensor:
        return self.decoder.logits(self.hidden(tokens)[:, wanted])[0]

    @torch.no_grad()
    def hidden(self, tokens: Sequence[int]) -> Tensor:
        for cache in self.caches:
            cache.length = self.position
        ids = torch.tensor([tokens] * self.copies, device=self.device)
        return self.decoder.hidden(ids, self.position, self.caches)

    def hidden_states(self, tokens: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Feed any number of tokens in bounded memory. Gives each piece's position, and its states before the head."""
        length = max(min(PIECE, SCORES // (self.decoder.config.n_heads * self.context)), 1)
        for at in range(0, len(tokens), length):
            start = self.position
            yield start, self.advance(self.hidden, tokens[at : at + length])[0]

    def take_in(self, tokens: Sequence[int]) -> None:
        """Feed any number of tokens, only for their cache entries."""
        for _ in self.hidden_states(tokens):
            pass

    def branch(self) -> Branches:
        caches = [cache.select([0], self.position) for cache in self.caches]

        @torch.no_grad()
        def step(parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
            start = caches[0].length
            for index, cache in enumerate(caches):
                caches[index] = cache.select(parents, start)
            return self.decoder(torch.tensor(tokens, device=self.device)[:, None], start, caches)[:, 0].float()

        return step

    @torch.no_grad()
    def logits(self, batch: Tensor) -> Tensor:
        length, batch = batch.shape[1], batch.to(self.device)
        if length <= PIECE:
            return self.decoder(batch).cpu().float()
        caches = [BufferCache(length) for _ in self.decoder.layers]
        pieces = [self.decoder.hidden(batch[:, at : at + PIECE], at, caches) for at in range(0, length, PIECE)]
        return self.decoder.logits(torch.cat(pieces, 1)).cpu().float()

    def write(self, scripts: Sequence[Script], prompts: Sequence[int], length: int, vocabulary: int) -> None:
        decoder = self.decoder
        resting = any(isinstance(layer, Linear) and not layer.at_hand for layer in decoder.modules())
        if resting and dense_bytes(decoder, torch.float32) <= DENSE_BYTES:
            densify(decoder := fork(decoder))
        write_batch(decoder, scripts, prompts, length, lambda logits: logits[:, :vocabulary].argmax(-1))
