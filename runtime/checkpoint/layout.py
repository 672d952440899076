"""Converts between the decoder's tensors and those that each family's checkpoints store."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor

from runtime.model.config import ModelConfig
from runtime.quantized.weights import QuantizedWeight
from runtime.system.errors import Refusal

Weights = dict[str, Tensor | QuantizedWeight]

MAPPED = (torch.bfloat16, torch.float16, torch.float32)  # matrices of these types stay in their file
LAST_GAIN = "norm.weight"


def stored_name(config: ModelConfig, name: str) -> str:
    names = config.family.stored_names
    for path in names:
        if "." in path and f".{path}." in f".{name}.":
            return name.replace(path, names[path])
    return ".".join(names.get(part, part) for part in name.split("."))


def decoder_names(config: ModelConfig, name: str) -> list[str]:
    """Those of the decoder's tensors or layers that a stored one holds: several, if matrices are stacked in it."""
    names = config.family.stored_names
    choices = [[ours for ours in names if names[ours] == part] or [part] for part in name.split(".")]
    return [".".join(parts) for parts in product(*choices)]


def stored_together(config: ModelConfig, name: str) -> list[str]:
    """The layers that share a stored matrix with this one, and so must share its grid."""
    return decoder_names(config, stored_name(config, name))


def gain_offset(config: ModelConfig, name: str) -> float:
    plain = config.family.plain_gain
    return 0.0 if plain and name.endswith(plain) else config.family.norm_offset


def gain_from_stored(config: ModelConfig, name: str, stored: Tensor) -> Tensor:
    """The last norm's gain also divides the logits, which saves an op as wide as the vocabulary."""
    return (stored + gain_offset(config, name)) / (config.logits_divisor if name == LAST_GAIN else 1)


def gain_to_stored(config: ModelConfig, name: str, gain: Tensor) -> Tensor:
    return gain * (config.logits_divisor if name == LAST_GAIN else 1) - gain_offset(config, name)


def split(value: Tensor | QuantizedWeight, sizes: list[int]) -> list[Tensor] | list[QuantizedWeight]:
    if isinstance(value, Tensor):
        return list(value.split(sizes))
    return [value.rows(slice(*edges)) for edges in pairwise([0, *accumulate(sizes)])]


def join(parts: list[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    weights = [part for part in parts if isinstance(part, QuantizedWeight)]
    return QuantizedWeight.stacked(weights) if weights else torch.cat([p for p in parts if isinstance(p, Tensor)])


def is_unused(config: ModelConfig, name: str) -> bool:
    """A checkpoint may hold key and value projections for layers that borrow another's cache."""
    if name.endswith("rotary_emb.inv_freq") or name.startswith(config.family.unused):
        return True
    match = re.match(r"layers\.(\d+)\.self_attn\.[kv]_", name)
    return match is not None and config.n_layers - config.borrowing_layers <= int(match[1]) < config.n_layers


def from_stored(config: ModelConfig, stored: Weights, rows: Mapping[str, int]) -> Weights:
    """`rows` has the height of each of the decoder's matrices, by its layer's name."""
    state = Weights()
    for key, value in stored.items():
        names = decoder_names(config, key.removeprefix("model."))
        if isinstance(value, Tensor) and not (value.ndim == 2 and value.dtype in MAPPED):
            value = gain_from_stored(config, names[0], value.float()) if key.endswith("norm.weight") else value.float()
        if len(names) > 1:
            sizes = [rows.get(name.rpartition(".")[0], 0) for name in names]
            if len(value if isinstance(value, Tensor) else value.codes) != sum(sizes):
                raise Refusal(f"The checkpoint's {key} does not fit the model in config.json.")
            state.update(zip(names, split(value, sizes), strict=True))
        elif not is_unused(config, names[0]):
            state[names[0]] = value
    return state


def to_stored(config: ModelConfig, state: Weights) -> Weights:
    stored = Weights()
    for name in state:
        key = ("" if name.startswith("lm_head.") else "model.") + stored_name(config, name)
        if key not in stored:
            parts = [state[member] for member in stored_together(config, name)]
            value = join(parts) if len(parts) > 1 else parts[0]
            if isinstance(value, Tensor) and name.endswith("norm.weight"):
                value = gain_to_stored(config, name, value)
            stored[key] = value
    return stored
