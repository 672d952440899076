"""The engine for a QNN `.pte`, on the HTP emulator."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from backends.qnn.backend import QnnProgram
from backends.qnn.contract import TREE_WIDTH, Shape
from backends.qnn.host.process import QnnProcess
from runtime.engines.engine import EMULATOR, Engine, ProgramEngine, Tree
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.draft_table import DraftTable
from runtime.quantized.taps import Tap, taps
from runtime.records.verification import Twin

if TYPE_CHECKING:
    from backends.qnn.host.further import Twins

# The emulator maps under 4 GiB of contexts, and there each method has all the weights. A file of two methods that is
# larger than this leaves no room for a third, so its methods take turns.
ROOMY_BYTES = 2e9


def codes(entries: Tensor, tap: Tap) -> np.ndarray:
    """What the HTP stores for values that this tap has rounded."""
    assert tap.encoding
    return (tap.encoding.steps(entries.float()) + tap.encoding.zero).cpu().numpy().astype(f"uint{tap.encoding.bits}")


def among_decoys(tokens: Sequence[int], width: int) -> tuple[Tree, list[int]]:
    """A tree of up to `width` nodes, and its path that spells `tokens`. Each other node is an elder sibling of one."""
    tree, path = Tree([tokens[0]], [-1]), [0]
    for at, token in enumerate(tokens[1:]):
        siblings = [tokens[at], token] if at < width - len(tokens) else [token]
        tree.tokens.extend(siblings)
        tree.parents.extend([path[-1]] * len(siblings))
        path.append(len(tree.tokens) - 1)
    return tree, path


class QnnEngine(ProgramEngine):
    label = EMULATOR
    probes: list[np.ndarray]  # what the last run gave beyond its contract, in a file built to be looked into

    def __init__(self, path: Path, twins: Twins | None = None) -> None:
        """`twins` supplies the further methods that the file lists and does not hold."""
        self.path, self.twins, self.process = path.resolve(), twins, QnnProcess()
        try:
            is_large = path.is_file() and path.stat().st_size > ROOMY_BYTES
            self.chunk, self.context, self.scale, self.zero, shapes, table = self.call("describe", is_large)
        except BaseException:
            self.close()
            raise
        self.reach = 0 if self.call("is_recurrent") else None
        self.follower: EagerEngine | None = None
        self.further = {shape.method: shape for shape in shapes if twins or self.call("holds", shape.method)}
        # The shorter contexts give the same results, so only verification runs them here.
        self.tree_shape = Shape(TREE_WIDTH, self.context)
        if self.tree_shape.method in self.further:
            self.draft_cost, self.drafts = 0.0, DraftTable() if table is None else DraftTable(table)

    def call(self, function: str, *arguments: object) -> Any:
        return self.process.call(f"backends.qnn.host.emulator:{function}", self.path, *arguments)

    def decoded(self, logits: np.ndarray) -> Tensor:
        return (torch.from_numpy(logits[0]).float() - self.zero) * self.scale

    def run(self, tokens: Sequence[int]) -> Tensor:
        if self.forced_method:
            return self.run_among_decoys(self.further[self.forced_method], tokens)
        pieces, done = [], 0
        while done < len(tokens):
            start = self.position + done
            # The prefill graph has room for a past of C - N only; beyond that, tokens go one by one.
            count = self.chunk if start <= self.context - self.chunk else 1
            piece = list(tokens[done : done + count])
            pieces.append(self.call("step", piece, start))
            done += len(piece)
        logits, *self.probes = (np.concatenate(parts, 1) for parts in zip(*pieces, strict=True))
        return self.decoded(logits)

    def run_among_decoys(self, shape: Shape, tokens: Sequence[int]) -> Tensor:
        tree, path = among_decoys(tokens, shape.width)
        logits = self.run_further(shape, tree)
        self.call("keep", path, self.position)
        return logits[path]

    def run_further(self, shape: Shape, tree: Tree) -> Tensor:
        if self.twins and not self.call("holds", shape.method):
            with tempfile.TemporaryDirectory() as folder:
                self.call("drop_twin")  # first, for its memory
                self.twins.compile(shape, twin := Path(folder) / "twin.pte")
                if phone_file := self.twins.phone_file:
                    self.process.call(
                        "backends.qnn.host.twin:compare_further", phone_file.resolve(), twin, self.twins.program.renamed
                    )
                self.call("load_twin", twin, shape.method)
        return self.decoded(self.call("try_tree", shape.method, tree.tokens, tree.parents, self.position)[0])

    @property
    def tree_width(self) -> int:
        return TREE_WIDTH if self.position <= self.tree_shape.past else 1

    def run_tree(self, tree: Tree) -> Tensor:
        return self.run(tree.tokens) if len(tree.tokens) == 1 else self.run_further(self.tree_shape, tree)

    def keep(self, tree: Tree, path: Sequence[int]) -> None:
        if len(tree.tokens) > 1:
            self.call("keep", list(path), self.position)
        super().keep(tree, path)

    def fill(self, end: int, source: Engine) -> None:
        start = self.position if self.call("open_cache") else 0
        assert isinstance(source, EagerEngine)
        for layer, (attention, cache) in enumerate(source.kv_caches()):
            keys = codes(cache.keys[:, :, start:end].mT, attention.key)
            values = codes(cache.values[:, :, start:end], attention.value)
            self.call("write_cache", layer, start, keys, values)
        if self.reach == 0:
            self.call("write_states", self.states_after(end, source))
        self.position, self.held, self.furthest = end, source.held[:end], end

    def states_after(self, end: int, source: EagerEngine) -> list[np.ndarray]:
        """`source` has only those of its last token, so another engine follows through its text."""
        follower = self.follower = self.follower or EagerEngine(source.decoder)
        if unread := follower.reuse([*source.held[:end], 0])[:-1]:
            follower.take_in(unread)
        states = []
        for block, state in zip(source.decoder.blocks, follower.state, strict=True):
            for name, part in block.recurrent_parts:
                tensor, tap = cast(Tensor, part.recall(state[name])), next(iter(taps(part).values()), None)
                states.append(codes(tensor, tap) if tap else tensor.half().cpu().numpy())
        return states

    @contextmanager
    def disturbed(self, layers: Sequence[int], slots: range) -> Iterator[None]:
        """An in-place cache can be reached only after a `fill`."""
        self.call("flip_cache", layers, slots)
        yield
        self.call("flip_cache", layers, slots)

    def compare(self, phone_file: Path, program: QnnProgram, identical: bool) -> Twin:
        """Open the phone's file, and compare it with this one, which is then unloaded."""
        self.process.call("backends.qnn.host.emulator:load.cache_clear")
        expected = program.soc, program.context_sha256, identical, list(self.further), program.renamed
        return self.process.call("backends.qnn.host.twin:compare", phone_file.resolve(), self.path, *expected)

    def close(self) -> None:
        self.process.close()
