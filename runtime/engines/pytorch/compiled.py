"""The engine for `--compile`. One compiled block serves every layer, so compile time does not grow with depth."""

import shutil
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.engines.engine import Engine
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.model.kv_cache import KVCache
from runtime.model.mixer import State
from runtime.model.positions import PositionInputs
from runtime.model.products import linear
from runtime.model.sinks import TokenGain
from runtime.system.errors import Refusal

VARIANTS = 64  # graphs for one function: layers on different grids, times a few widths


@torch.compiler.substitute_in_graph(linear)
def traced_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The compiler cannot lower the oneDNN call that eager mode makes."""
    return F.linear(x, weight, bias)


class LastingCache(KVCache):
    """Never moves, since a CUDA graph holds its address. It starts as zeros, since masked entries are read too."""

    def allocate(self, like: Tensor) -> None:
        if not hasattr(self, "keys"):
            super().allocate(like)
            self.keys, self.values = torch.zeros_like(self.keys), torch.zeros_like(self.values)


class Slots(NamedTuple):
    """A cache that is told where to write by a tensor, so that one graph serves every position."""

    keys: Tensor
    values: Tensor
    positions: Tensor  # [N], of the new tokens
    seen: Tensor  # [T], of all that attention reads

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self.positions], self.values[:, :, self.positions] = keys.mT, values
        return self.keys[:, :, : len(self.seen)].mT, self.values[:, :, : len(self.seen)]


def enter(decoder: Decoder, tokens: Tensor, positions: Tensor, seen: Tensor) -> tuple[Tensor, list[PositionInputs]]:
    x = decoder.embed(tokens)
    return x, decoder.block_inputs(tokens, x, decoder.causal_positions(positions, seen))


class CompiledEngine(EagerEngine):
    """Decode steps and scored text are compiled. A prompt is read once, so it is read in eager mode."""

    logits = Engine.logits  # type: ignore[assignment]

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        if self.device.type == "cpu" and not shutil.which(torch._inductor.config.cpp.cxx[-1]):
            raise Refusal("--compile needs a C++ compiler. Install g++ or set CXX, or drop --compile.")
        self.label, self.draft_cost = f"compiled on {self.device}", 1.0  # each width of draft would need its own graph
        has_own_caches = all(isinstance(state, KVCache) for block in self.state for state in block.values())
        if decoder.config.shares_caches or not has_own_caches:
            raise Refusal(
                "--compile holds no state but each attention's own, and this model has another kind. Drop it."
            )
        self.caches = [{name: LastingCache(self.context) for name in block} for block in self.state]
        self.state = cast(list[dict[str, State]], self.caches)
        self.places = torch.arange(self.context, device=self.device)
        self.inputs = torch.zeros(2, dtype=torch.long, device=self.device)  # a decode step's token and position
        self.graph: torch.cuda.CUDAGraph | None = None
        build: Any = partial(torch.compile, options={"coordinate_descent_tuning": self.device.type == "cuda"})
        self.enter, self.block, self.leave = build(enter), build(Block.forward), build(Decoder.logits)

    def through(self, tokens: Tensor, positions: Tensor, seen: Tensor) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=VARIANTS):
            x, by_block = self.enter(self.decoder, tokens.expand(self.copies, -1), positions, seen)
            layers = zip(self.decoder.blocks, by_block, self.caches, strict=True)
            gain = TokenGain()
            for block, inputs, caches in layers:
                slots = {name: Slots(cache.keys, cache.values, positions, seen) for name, cache in caches.items()}
                x = self.block(block, x, inputs, slots, gain)
            return self.leave(self.decoder, x)[0]

    def step(self) -> Tensor:
        return self.through(self.inputs[:1], self.inputs[1:], self.places)

    @torch.no_grad()
    def run(self, tokens: Sequence[int]) -> Tensor:
        if not all(hasattr(cache, "keys") for block in self.caches for cache in block.values()):
            self.run_last(tokens[:1])  # the caches take their shapes from their first entries
        if len(tokens) > 1:
            ids, end = torch.tensor(tokens, device=self.device), self.position + len(tokens)
            return self.finished(self.through(ids, self.places[self.position : end].clone(), self.places[:end].clone()))
        self.inputs.copy_(torch.tensor([tokens[0], self.position]))
        if self.device.type != "cuda":
            return self.finished(self.step())
        if self.graph is None:
            self.step()  # compiles and tunes, which a capture cannot hold
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.output = self.step().float()
        self.graph.replay()
        return self.finished(self.output.clone())

    def close(self) -> None:
        self.graph = None  # NCCL cannot shut down while a graph holds its collectives
