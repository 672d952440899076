"""The calls that every runnable model answers, and the eager model's answers to them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from runtime.cache import BufferCache
from runtime.decoder import Decoder
from runtime.errors import Refusal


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
