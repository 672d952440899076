"""Drives a QNN `.pte` as its stock runner does. This module runs inside a `QnnProcess`."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.runtime import Runtime

from runtime.forward import FORWARD, constant
from runtime.qnn.contract import ATTEND, DECODE, PREFILL


class InPlace:
    chunk, logits_encoding = 1, (1.0, 0)

    def __init__(self, program: Any) -> None:
        self.program, self.method = program, program.load_method(FORWARD)
        self.context = constant(program, "get_max_context_len")

    def step(self, tokens: list[int], start: int) -> list[np.ndarray]:
        return [output.numpy() for output in self.method.execute([torch.tensor([tokens]), torch.tensor([start])])]


class Concat:
    def __init__(self, program: Any) -> None:
        self.program = program
        self.methods = {name: self.program.load_method(name) for name in (PREFILL, DECODE)}
        _, _, self.chunk, self.context = self.methods[PREFILL].metadata.input_tensor_meta(1).sizes()
        layers, heads, dim = (self.constant(name) for name in ("n_layers", "n_kv_heads", "head_dim"))
        dtype = np.dtype(f"uint{self.constant('kv_io_bit_width')}")
        self.keys = np.zeros((layers, 1, heads, dim, self.context), dtype)
        self.values = np.zeros((layers, 1, heads, self.context, dim), dtype)
        self.window = self.constant("sliding_window") if "get_sliding_window" in self.program.method_names else None
        self.logits_encoding = self.constant("logits_scale"), self.constant("logits_zero_point")

    def constant(self, name: str) -> Any:
        return constant(self.program, f"get_{name}")

    def step(self, tokens: list[int], start: int) -> list[np.ndarray]:
        """A decode step for one token, else a prefill chunk, padded if it is short. Gives logits, then any probes."""
        count = len(tokens)
        method, width = (DECODE, 1) if count == 1 else (PREFILL, self.chunk)
        past = self.context - width
        mask = np.zeros((1, 1, width, self.context), np.uint16)
        mask[..., :start] = ATTEND
        mask[..., past:] = np.tri(width) * ATTEND
        ids = np.array([tokens + [0] * (width - count)], np.int32)
        positions = np.arange(start, start + width, dtype=np.int32)[None]
        masks = [mask]
        if self.window:
            ages = positions.T - np.concatenate([np.arange(past), positions[0]])
            masks.append(mask * (ages < self.window))
        inputs = [ids, *masks, positions, *self.keys[..., :past], *self.values[..., :past, :]]
        outputs = self.methods[method].execute([torch.from_numpy(np.ascontiguousarray(x)) for x in inputs])
        logits, *entries = (output.numpy() for output in outputs)
        layers = len(self.keys)
        self.keys[..., start : start + count] = np.stack(entries[:layers])[..., :count]
        self.values[..., start : start + count, :] = np.stack(entries[layers : 2 * layers])[..., :count, :]
        return [output[:, :count] for output in (logits, *entries[2 * layers :])]


@cache
def load(path: Path) -> InPlace | Concat:
    program = Runtime.get().load_program(path)
    return InPlace(program) if FORWARD in program.method_names else Concat(program)


def describe(path: Path) -> tuple[int, int, float, int]:
    """The prefill length, the context length, and the scale and zero point of the logits."""
    emulator = load(path)
    scale, zero = emulator.logits_encoding
    return emulator.chunk, emulator.context, scale, zero


def step(path: Path, tokens: list[int], start: int) -> list[np.ndarray]:
    return load(path).step(tokens, start)
