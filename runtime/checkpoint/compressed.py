"""Quantized weights in the compressed-tensors format, which Transformers and vLLM read too."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from safetensors.torch import save_file
from torch import Tensor

from runtime.checkpoint import record
from runtime.checkpoint.tensors import WEIGHTS, stored_name
from runtime.config import ModelConfig
from runtime.files import write_json
from runtime.layers import quantized_weights
from runtime.model import Model
from runtime.weights import Grid, QuantizedWeight, lpbq_parts

PACKED = "pack-quantized"


def scheme(grid: Grid, names: list[str]) -> QuantizationScheme:
    strategy = "group" if grid.group_size else "channel"
    weights = QuantizationArgs(
        num_bits=grid.bits, symmetric=grid.symmetric, strategy=strategy, group_size=grid.group_size
    )
    return QuantizationScheme(targets=names, weights=weights, format=PACKED)


def save_quantized(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors = dict(model.decoder.state_dict())
    users: dict[Grid, list[str]] = defaultdict(list)
    for name, weight in quantized_weights(model.decoder).items():
        users[weight.grid].append(stored_name(name))
        tensors[f"{name}.weight_packed"] = pack_to_int32(weight.codes, weight.grid.bits)
        tensors[f"{name}.weight_scale"] = weight.scales
        tensors[f"{name}.weight_shape"] = torch.tensor(weight.codes.shape)
        if weight.zeros is not None:
            tensors[f"{name}.weight_zero_point"] = pack_to_int32(weight.zeros, weight.grid.bits, packed_dim=0)
    stored = {stored_name(name): tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt"})

    groups = {f"group_{index}": scheme(*item) for index, item in enumerate(users.items())}
    layout = QuantizationConfig(config_groups=groups, format=PACKED, quantization_status="compressed")
    config = {key: value for key, value in model.decoder.config.source.items() if key != "torch_dtype"}
    config |= {"dtype": "float32", "tie_word_embeddings": False}
    config["quantization_config"] = layout.model_dump(mode="json") | {"version": library_version}
    write_json(folder / "config.json", config)
    model.tokenizer.save(folder)
    record.write(folder, model)


def take_weights(config: ModelConfig, tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    """Remove each quantized layer's tensors from `tensors`, and return the layers."""
    layout = QuantizationConfig.model_validate(config.source["quantization_config"])
    arguments: dict[str, Any] = {t: group.weights for group in layout.config_groups.values() for t in group.targets}
    weights = {}
    for name in [key.removesuffix(".weight_packed") for key in tensors if key.endswith(".weight_packed")]:
        args, scales = arguments[stored_name(name)], tensors.pop(f"{name}.weight_scale").float()
        shape = torch.Size(tensors.pop(f"{name}.weight_shape").tolist())
        codes = unpack_from_int32(tensors.pop(f"{name}.weight_packed"), args.num_bits, shape)
        zeros = tensors.pop(f"{name}.weight_zero_point", None)
        if zeros is not None:
            zeros = unpack_from_int32(zeros, args.num_bits, scales.shape, packed_dim=0)
        # The format has no word for LPBQ, but the scales show it.
        lpbq = bool(args.group_size) and args.symmetric and torch.equal(torch.mul(*lpbq_parts(scales)), scales)
        weights[name] = QuantizedWeight(
            Grid(args.num_bits, args.group_size, lpbq, args.symmetric), codes, scales, zeros
        )
    return weights
