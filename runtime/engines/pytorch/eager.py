"""The engine that runs the decoder itself, in eager mode."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from runtime.engines.engine import PIECE, Branches, Engine, Script
from runtime.engines.pytorch.batch import write_batch
from runtime.model.activations import are_rounded
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.kv_cache import KVCache
from runtime.model.layers import DENSE_BYTES, Linear, dense_bytes, densify
from runtime.model.model import fork

SCORES = 2**26  # the most attention scores in one piece of a text that fills a long context


class EagerEngine(Engine):
    copies = 1  # of the sequence, computed side by side, to time a batch

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.context = decoder, decoder.context
        self.state = decoder.new_state(self.context)
        self.label = f"in eager mode on {self.device}"
        self.reach = None if decoder.rewinds else 0
        # Rounded activations magnify the last bits, in which a wider call differs.
        if decoder.rewinds and not are_rounded(decoder):
            self.draft_cost = 0.15

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    def kv_caches(self) -> list[tuple[Attention, KVCache]]:
        """Each attention that has keys and values, with those."""
        caches = (state for block in self.state for state in block.values() if isinstance(state, KVCache))
        return list(zip(self.decoder.cache_owners, caches, strict=True))

    def settle(self) -> None:
        """Bring each mixer's state to the engine's position, which `rewind` may have moved."""
        for block in self.state:
            for state in block.values():
                state.rewind(self.position)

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
        self.settle()
        ids = torch.tensor([tokens] * self.copies, device=self.device)
        return self.decoder.hidden(ids, self.position, self.state)

    def hidden_states(self, tokens: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Feed any number of tokens in bounded memory. Gives each piece's position, and its states before the head."""
        heads = max((attention.config.n_heads for attention in self.decoder.mixers(Attention)), default=1)
        length = max(min(PIECE, SCORES // (heads * self.context)), 1)
        for at in range(0, len(tokens), length):
            start = self.position
            yield start, self.advance(self.hidden, tokens[at : at + length])[0]

    def take_in(self, tokens: Sequence[int]) -> None:
        for _ in self.hidden_states(tokens):
            pass

    def branch(self) -> Branches:
        self.settle()
        state, positions = list(self.state), itertools.count(self.position)

        @torch.no_grad()
        def step(parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
            for index, block in enumerate(state):
                state[index] = {name: part.select(parents) for name, part in block.items()}
            return self.decoder(torch.tensor(tokens, device=self.device)[:, None], next(positions), state)[:, 0].float()

        return step

    @torch.no_grad()
    def logits(self, batch: Tensor) -> Tensor:
        length, batch = batch.shape[1], batch.to(self.device)
        if length <= PIECE:
            return self.decoder(batch).cpu().float()
        state = self.decoder.new_state(length)
        pieces = [self.decoder.hidden(batch[:, at : at + PIECE], at, state) for at in range(0, length, PIECE)]
        return self.decoder.logits(torch.cat(pieces, 1)).cpu().float()

    def write(self, scripts: Sequence[Script], prompts: Sequence[int], length: int, vocabulary: int) -> None:
        decoder = self.decoder
        resting = any(isinstance(layer, Linear) and not layer.at_hand for layer in decoder.modules())
        if resting and dense_bytes(decoder, torch.float32) <= DENSE_BYTES:
            densify(decoder := fork(decoder))
        write_batch(decoder, scripts, prompts, length, lambda logits: logits[:, :vocabulary].argmax(-1))
