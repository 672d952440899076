"""Drives a QNN `.pte` as a phone's runner does. This module runs inside a `QnnProcess`."""

from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.runtime import Runtime

from backends.qnn.contract import ATTEND, DECODE, FURTHER_SHAPES, PREFILL, STATE_ZEROS, Shape
from backends.qnn.host.exposed import DTYPES, expose_caches
from runtime.engines.pte.text_runner import DRAFT_TABLE, FORWARD, constant
from runtime.model import masks

STATE_TYPES = {5: np.float16, 27: np.uint16}  # by ExecuTorch's numbers for them


class InPlace:
    chunk, logits_encoding = 1, (1.0, 0)

    def __init__(self, path: Path, program: Any) -> None:
        self.path, self.program, self.method = path, program, program.load_method(FORWARD)
        self.context = constant(program, "get_max_context_len")
        self.caches: list[np.ndarray] = []  # none while the delegate keeps them

    def step(self, tokens: list[int], start: int) -> list[np.ndarray]:
        inputs = [torch.tensor([tokens]), torch.tensor([start]), *map(torch.from_numpy, self.caches)]
        return [output.numpy() for output in self.method.execute(inputs)]

    def open_cache(self) -> bool:
        """Go on in a copy of the program whose cache is ours. What the delegate's own cache held is lost."""
        if self.caches:
            return True
        del self.method, self.program  # else ExecuTorch would take the copy's contexts for those already loaded
        copy = Path("exposed.pte")  # in the process's own temporary folder
        self.caches = [np.zeros(port.shape, DTYPES[port.data_type]) for port in expose_caches(self.path, copy)]
        self.keys, self.values = self.caches[0::2], self.caches[1::2]
        self.program = Runtime.get().load_program(copy)
        self.method = self.program.load_method(FORWARD)
        copy.unlink()
        return False


class Concat:
    def __init__(self, path: Path, program: Any) -> None:
        self.path, self.program, self.methods = path, program, dict[str, Any]()
        self.one_at_a_time = False  # if so, a method is unloaded before another is loaded
        _, _, self.chunk, self.context = program.metadata(PREFILL).input_tensor_meta(1).sizes()
        ports = program.metadata(DECODE)
        zeros = program.load_method(STATE_ZEROS).execute([]) if STATE_ZEROS in program.method_names else []
        shapes = [list(ports.input_tensor_meta(at).sizes()) for at in range(ports.num_inputs())]
        first, end = 4 if "get_sliding_window" in program.method_names else 3, len(shapes) - len(zeros)
        caches, dtype = shapes[first : end - 1 if zeros else end], np.dtype(f"uint{self.constant('kv_io_bit_width')}")
        self.keys = [np.zeros((*shape[:3], self.context), dtype) for shape in caches[: len(caches) // 2]]
        self.values = [np.zeros((*shape[:2], self.context, shape[3]), dtype) for shape in caches[len(caches) // 2 :]]
        self.first_states: list[np.ndarray] = [
            np.full(shapes[at], zero, np.uint16).view(STATE_TYPES[ports.input_tensor_meta(at).dtype()])
            for at, zero in enumerate(zeros, end)
        ]
        self.states = self.first_states
        self.window = self.constant("sliding_window") if "get_sliding_window" in self.program.method_names else None
        self.logits_encoding = self.constant("logits_scale"), self.constant("logits_zero_point")
        self.waiting: list[np.ndarray] = []  # the latest call's keys, values and states
        self.twin: Any = None  # the program of a further method that came from another file

    def open_cache(self) -> bool:
        return True

    def constant(self, name: str) -> Any:
        return constant(self.program, f"get_{name}")

    def make_room(self) -> None:
        """A program keeps each method that it has loaded, so the file is opened anew."""
        if self.one_at_a_time and self.methods:
            self.methods, self.program, self.twin = {}, None, None
            self.program = Runtime.get().load_program(self.path)

    def method(self, name: str) -> Any:
        if name not in self.methods:
            self.make_room()
            self.methods[name] = self.program.load_method(name)
        return self.methods[name]

    def step(self, tokens: list[int], start: int) -> list[np.ndarray]:
        """A decode step for one token, else a prefill chunk, padded if it is short. Gives logits, then any probes."""
        count = len(tokens)
        outputs = self.try_tree(DECODE if count == 1 else PREFILL, tokens, list(range(-1, count - 1)), start)
        self.keep(list(range(count)), start)
        return outputs

    def try_tree(self, name: str, tokens: list[int], parents: list[int], start: int) -> list[np.ndarray]:
        """The tokens' new keys and values wait for `keep`."""
        method, count = self.method(name), len(tokens)
        _, _, width, context = method.metadata.input_tensor_meta(1).sizes()
        past = context - width
        ids = np.array([tokens + [0] * (width - count)], np.int32)
        above = masks.ancestors(parents + list(range(count - 1, width - 1)))  # the padding follows the last token
        positions = (start + above.sum(1) - 1).astype(np.int32)
        cached = np.arange(past)
        visible = [np.concatenate([np.tile(cached < start, (width, 1)), above], 1)]
        if self.window:
            visible.append(visible[0] & masks.recent(positions, np.concatenate([cached, positions]), self.window))
        codes = [(mask * np.uint16(ATTEND))[None, None] for mask in visible]
        inputs = [
            ids,
            *codes,
            positions[None],
            *(x[..., :past] for x in self.keys),
            *(x[:, :, :past] for x in self.values),
        ]
        if self.states:
            inputs += [np.array([count], np.int32), *(self.states if start else self.first_states)]
        outputs = method.execute([torch.from_numpy(np.ascontiguousarray(x)) for x in inputs])
        logits, *entries = (output.numpy() for output in outputs)
        kept = 2 * len(self.keys) + len(self.states)
        self.waiting = [entry.copy() for entry in entries[:kept]]
        return [output[:, :count] for output in (logits, *entries[kept:])]

    def keep(self, path: list[int], start: int) -> None:
        new = iter(self.waiting)
        for keys in self.keys:
            keys[..., start : start + len(path)] = next(new)[..., path]
        for values in self.values:
            values[:, :, start : start + len(path)] = next(new)[:, :, path]
        self.states = list(new)


@cache
def load(path: Path) -> InPlace | Concat:
    import executorch.kernels.quantized  # noqa: F401 - registers the kernel that looks up per-layer embeddings

    program = Runtime.get().load_program(path)
    return InPlace(path, program) if FORWARD in program.method_names else Concat(path, program)


def concat(path: Path) -> Concat:
    emulator = load(path)
    assert isinstance(emulator, Concat)
    return emulator


def describe(path: Path, one_at_a_time: bool) -> tuple[int, int, float, int, list[Shape], np.ndarray | None]:
    """The prefill length, the context, the logits' scale and zero point, the further methods, and the draft table."""
    emulator = load(path)
    if isinstance(emulator, Concat):
        emulator.one_at_a_time = one_at_a_time
        for name in (PREFILL,) if one_at_a_time else (PREFILL, DECODE):
            emulator.method(name)
    program, (scale, zero) = emulator.program, emulator.logits_encoding
    sizes = program.load_method(FURTHER_SHAPES).execute([]) if FURTHER_SHAPES in program.method_names else []
    table = constant(program, DRAFT_TABLE).numpy().copy() if DRAFT_TABLE in program.method_names else None
    return (
        emulator.chunk,
        emulator.context,
        scale,
        zero,
        [Shape(*pair) for pair in batched(sizes, 2, strict=True)],
        table,
    )


def is_recurrent(path: Path) -> bool:
    return STATE_ZEROS in load(path).program.method_names


def holds(path: Path, method: str) -> bool:
    return method in concat(path).methods or method in concat(path).program.method_names


def load_twin(path: Path, twin: Path, method: str) -> None:
    """Take a further method from a file of its own."""
    concat(path).make_room()
    program = Runtime.get().load_program(twin.read_bytes())
    concat(path).twin, concat(path).methods[method] = program, program.load_method(method)


def drop_twin(path: Path) -> None:
    emulator = concat(path)
    emulator.methods, emulator.twin = (
        {name: x for name, x in emulator.methods.items() if name in (PREFILL, DECODE)},
        None,
    )


def try_tree(path: Path, method: str, tokens: list[int], parents: list[int], start: int) -> list[np.ndarray]:
    return concat(path).try_tree(method, tokens, parents, start)


def keep(path: Path, nodes: list[int], start: int) -> None:
    concat(path).keep(nodes, start)


def step(path: Path, tokens: list[int], start: int) -> list[np.ndarray]:
    return load(path).step(tokens, start)


def open_cache(path: Path) -> bool:
    """Make ready for `write_cache`. Says whether the cache still holds its entries."""
    return load(path).open_cache()


def write_cache(path: Path, layer: int, start: int, keys: np.ndarray, values: np.ndarray) -> None:
    """Codes for N positions: keys [1, K, D, N] and values [1, K, N, D]."""
    emulator, end = load(path), start + keys.shape[-1]
    emulator.keys[layer][..., start:end] = keys
    emulator.values[layer][..., start:end, :] = values


def write_states(path: Path, states: list[np.ndarray]) -> None:
    concat(path).states = states


def flip_cache(path: Path, layers: list[int], slots: range) -> None:
    """Move each code in these slots by half of its range. Doing so again restores them."""
    emulator, chosen = load(path), slice(slots.start, slots.stop)
    for layer in layers:
        for codes in (emulator.keys[layer][..., chosen], emulator.values[layer][..., chosen, :]):
            codes ^= 1 << (8 * codes.itemsize - 1)
