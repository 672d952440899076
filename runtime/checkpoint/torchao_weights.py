"""Integer weights as torchao saves them, such as those of quantization-aware training.

torchao rebuilds its own tensors: from safetensors and their metadata, or from a pickle that is read with
`weights_only`, which admits torchao's classes and runs no code from the file.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
from torchao.quantization import Int8Tensor, IntxUnpackedToInt8Tensor
from torchao.quantization.quant_primitives import _DTYPE_TO_QVALUE_BOUNDS

from runtime.checkpoint.tensors import only_tensors, read_file
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system.errors import Refusal


def read_tensors(paths: Iterable[Path]) -> dict[str, Any]:
    """A weight's parts may lie in several shards."""
    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for path in paths:
        tensors |= only_tensors(path, read_file(path), torchao=True)
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                metadata |= file.metadata() or {}
    if "tensor_names" not in metadata:
        return tensors
    try:
        rebuilt, rest = unflatten_tensor_state_dict(tensors, metadata)
    except Exception as error:  # it checks with several types
        raise Refusal(f"torchao cannot read this checkpoint: {error}") from error
    return rest | rebuilt


def take_weights(tensors: dict[str, Any]) -> dict[str, QuantizedWeight]:
    """Remove each quantized layer's tensor from `tensors`, and return the layers."""
    names = [name for name, tensor in tensors.items() if type(tensor).__module__.startswith("torchao.")]
    return {name: take_weight(name, tensors.pop(name)) for name in names}


def take_weight(name: str, tensor: Any) -> QuantizedWeight:
    """How it says that activations are rounded is left to the backend."""
    plain = isinstance(tensor, IntxUnpackedToInt8Tensor | Int8Tensor) and tensor.qdata.ndim == 2
    if not plain or tensor.block_size[0] != 1 or getattr(tensor, "act_pre_scale", None) is not None:
        raise Refusal(
            f"{name} is a torchao {type(tensor).__name__} of a kind that is not read. Save it with "
            "Int8DynamicActivationIntxWeightConfig or IntxWeightOnlyConfig, or give the float model."
        )
    codes, zeros = tensor.qdata, getattr(tensor, "zero_point", None)
    _, highest = _DTYPE_TO_QVALUE_BOUNDS[getattr(tensor, "target_dtype", torch.int8)]
    bits = 4 if highest <= Grid(4).high else 8
    zeros = None if zeros is None else zeros.reshape(len(codes), -1)
    return QuantizedWeight.imported(name, Grid(bits), codes, tensor.scale.reshape(len(codes), -1), zeros, None)
