"""Converts between the decoder's tensors and those that each family's checkpoints store."""

import re
from collections.abc import Mapping
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from runtime.model.config import ModelConfig
from runtime.quantized.weights import QuantizedWeight
from runtime.system.errors import Refusal

Weights = dict[str, Tensor | QuantizedWeight]

MAPPED = (torch.bfloat16, torch.float16, torch.float32)  # matrices of these types stay in their file
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# Stored name: the decoder's. Everywhere else, post_attention_layernorm is the norm before the MLP.
OUT_NORMS = {
    "post_attention_layernorm": "attention_out_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "mlp_out_norm",
}


def renamed(name: str, names: dict[str, str]) -> str:
    return ".".join(names.get(part, part) for part in name.split("."))


def stored_together(config: ModelConfig, name: str) -> list[str]:
    """The layers that share a stored matrix with this one, and so must share its grid."""
    parent, _, last = name.rpartition(".")
    parts = next((parts for parts in FUSED.values() if config.family.fused and last in parts), None)
    return [f"{parent}.{part}" for part in parts] if parts else [name]


def split(value: Tensor | QuantizedWeight, sizes: list[int]) -> list[Tensor] | list[QuantizedWeight]:
    if isinstance(value, Tensor):
        return list(value.split(sizes))
    return [value.rows(slice(*edges)) for edges in pairwise([0, *accumulate(sizes)])]


def join(parts: list[Tensor | QuantizedWeight]) -> Tensor | QuantizedWeight:
    weights = [part for part in parts if isinstance(part, QuantizedWeight)]
    return QuantizedWeight.stacked(weights) if weights else torch.cat([p for p in parts if isinstance(p, Tensor)])


def from_stored(config: ModelConfig, stored: Weights, rows: Mapping[str, int]) -> Weights:
    """`rows` has the height of each of the decoder's matrices, by its layer's name."""
    state = Weights()
    for key, value in stored.items():
        name = renamed(key.removeprefix("model."), OUT_NORMS if config.family.out_norms else {})
        if isinstance(value, Tensor) and not (value.ndim == 2 and value.dtype in MAPPED):
            value = value.float() + config.family.norm_offset if name.endswith("norm.weight") else value.float()
        if fused := re.search("|".join(FUSED), name):
            names = [name.replace(fused[0], part) for part in FUSED[fused[0]]]
            sizes = [rows.get(part.rpartition(".")[0], 0) for part in names]
            if len(value if isinstance(value, Tensor) else value.codes) != sum(sizes):
                raise Refusal(f"The checkpoint's {key} does not fit the model in config.json.")
            state.update(zip(names, split(value, sizes), strict=True))
        elif not name.endswith("rotary_emb.inv_freq"):
            state[name] = value
    return state


def to_stored(config: ModelConfig, state: Weights) -> Weights:
    names = {ours: theirs for theirs, ours in OUT_NORMS.items()} if config.family.out_norms else {}
    names |= {part: whole for whole, parts in FUSED.items() for part in parts} if config.family.fused else {}
    stored = Weights()
    for name in state:
        module, _, kind = name.rpartition(".")
        key = ("" if module == "lm_head" else "model.") + renamed(name, names)
        if key not in stored:
            parts = [state[f"{member}.{kind}"] for member in stored_together(config, module)]
            value = join(parts) if len(parts) > 1 else parts[0]
            if isinstance(value, Tensor) and name.endswith("norm.weight"):
                value = value - config.family.norm_offset
            stored[key] = value
    return stored
