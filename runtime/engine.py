"""The calls that every runnable model answers, and the eager model's answers to them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor

from runtime.batch import Script, write_batch
from runtime.cache import BufferCache
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.layers import densify
from runtime.model import fork

PIECE = 512  # tokens fed at once, which bounds the memory of logits and attention scores


class Engine(ABC):
    """Reads one sequence, piece by piece, and keeps its cache between the pieces."""

    context: int
    position: int = 0

    def feed(self, tokens: Sequence[int]) -> Tensor:
        """Float logits [len(tokens), vocabulary] for tokens that follow those fed so far."""
        if self.position + len(tokens) > self.context:
            raise Refusal(f"{self.position + len(tokens)} tokens do not fit the context of {self.context}.")
        logits = self.run(tokens)
        self.position += len(tokens)
        return logits

    def rewind(self, position: int = 0) -> None:
        """Forget all but the first `position` tokens."""
        self.position = position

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
                    tokens = [script.send(int(self.feed(tokens)[-1, :vocabulary].argmax()))]

    @abstractmethod
    def run(self, tokens: Sequence[int]) -> Tensor: ...

    def close(self) -> None:  # noqa: B027 - only engines with a process of their own have work to do
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class EagerEngine(Engine):
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.context = decoder, decoder.context
        self.caches = [BufferCache(self.context) for _ in decoder.layers]

    @torch.no_grad()
    def run(self, tokens: Sequence[int]) -> Tensor:
        for cache in self.caches:
            cache.length = self.position
        ids = torch.tensor([tokens], device=self.decoder.norm.weight.device)
        return self.decoder(ids, self.position, self.caches)[0]

    @torch.no_grad()
    def logits(self, batch: Tensor) -> Tensor:
        length, batch = batch.shape[1], batch.to(self.decoder.norm.weight.device)
        if length <= PIECE:
            return self.decoder(batch).cpu()
        caches = [BufferCache(length) for _ in self.decoder.layers]
        pieces = [self.decoder.hidden(batch[:, at : at + PIECE], at, caches) for at in range(0, length, PIECE)]
        return self.decoder.logits(torch.cat(pieces, 1)).cpu()

    def write(self, scripts: Sequence[Script], prompts: Sequence[int], length: int, vocabulary: int) -> None:
        decoder = fork(self.decoder)
        densify(decoder)
        write_batch(decoder, scripts, prompts, length, lambda logits: logits[:, :vocabulary].argmax(-1))
