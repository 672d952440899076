"""Quantized weights in the compressed-tensors format, which Transformers and vLLM read too."""

from collections import defaultdict
from typing import Any

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.utils.match import match_name
from torch import Tensor

from runtime.errors import Refusal
from runtime.weights import Grid, QuantizedWeight

FORMATS = {"packed": "pack-quantized", "int": "int-quantized", "fake": "dense"}
FLOAT_FORMAT = "float-quantized"


def scheme(grid: Grid, layout: str, names: list[str]) -> QuantizationScheme:
    shape = {"strategy": "group" if grid.group_size else "channel", "group_size": grid.group_size}
    kind = "float" if grid.floating else "int"
    weights = QuantizationArgs(num_bits=grid.bits, type=kind, symmetric=grid.symmetric, **shape)
    return QuantizationScheme(targets=names, weights=weights, format=layout)


def put_weights(weights: dict[str, QuantizedWeight], save_format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and the `quantization_config` that describes them."""
    tensors = {}
    users: dict[tuple[Grid, str], list[str]] = defaultdict(list)
    for name, weight in weights.items():
        packed = save_format == "packed" and "embed_tokens" not in name  # Transformers cannot load that one packed
        layout = FORMATS["int" if save_format == "packed" and not packed else save_format]
        if weight.grid.floating and save_format != "fake":
            packed, layout = False, FLOAT_FORMAT
        users[weight.grid, layout].append(name.removesuffix(".weight"))
        zeros = weight.zeros
        if packed:
            tensors[f"{name}_packed"] = pack_to_int32(weight.codes, weight.grid.bits)
            tensors[f"{name}_shape"] = torch.tensor(weight.codes.shape)
            zeros = None if zeros is None else pack_to_int32(zeros, weight.grid.bits, packed_dim=0)
        else:
            tensors[name] = weight.dequantize() if save_format == "fake" else weight.codes
        if zeros is None and save_format == "fake":  # Transformers looks for them in a model that is not compressed
            zeros = torch.zeros_like(weight.scales, dtype=weight.codes.dtype)
        tensors[f"{name}_scale"] = weight.scales
        if zeros is not None:
            tensors[f"{name}_zero_point"] = zeros
    groups = {f"group_{index}": scheme(*kind, names) for index, (kind, names) in enumerate(users.items())}
    status = "frozen" if save_format == "fake" else "compressed"
    mixed = save_format == "packed" or any(layout == FLOAT_FORMAT for _, layout in users)
    layout = "mixed-precision" if mixed else FORMATS[save_format]
    config = QuantizationConfig(config_groups=groups, format=layout, quantization_status=status)
    return tensors, config.model_dump(mode="json") | {"version": library_version}


def kind_of(name: str, groups: list[dict[str, Any]]) -> Grid:
    """A target that names the layer, or matches it as a pattern, wins over one that names its class."""
    kind = "Embedding" if name.endswith("embed_tokens") else "Linear"
    for matches in (name.__eq__, lambda target: match_name(name, target), kind.__eq__):
        for group in groups:
            if any(map(matches, group["targets"])):
                return Grid(group["weights"]["num_bits"], floating=group["weights"]["type"] == "float")
    raise Refusal(f"{name} is quantized, but no group in quantization_config covers it.")


def check_settings(settings: dict[str, Any]) -> None:
    groups = settings.get("config_groups", {}).values()
    transforms = (settings.get("transform_config") or {}).get("config_groups", {}).values()
    unimplemented = {
        "kv_cache_scheme": settings.get("kv_cache_scheme"),
        "sparsity_config": (settings.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "transform_config": any("weight" not in use["location"] for group in transforms for use in group["apply"]),
        "input_activations": any(group.get("input_activations") for group in groups),
        "output_activations": any(group.get("output_activations") for group in groups),
        "weights.type": any(
            group["weights"]["type"] != "int" and group["weights"]["num_bits"] != 8 for group in groups
        ),
        "weights.strategy": any(group["weights"]["strategy"] not in ("tensor", "channel", "group") for group in groups),
    }
    if found := [key for key, used in unimplemented.items() if used]:
        raise Refusal(
            f"quantization_config has a {found[0]} that is not implemented. Only integer and fp8 weights are."
        )


def take_weights(settings: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    """Remove each quantized layer's tensors from `tensors`, and return the layers."""
    check_settings(settings)
    weights = {}
    for name in [key.removesuffix("_scale") for key in tensors if key.endswith(".weight_scale")]:
        kind = kind_of(name.removesuffix(".weight"), list(settings["config_groups"].values()))
        scales, zeros = tensors.pop(f"{name}_scale").float(), tensors.pop(f"{name}_zero_point", None)
        if f"{name}_packed" in tensors:
            shape = torch.Size(tensors.pop(f"{name}_shape").tolist())
            codes = unpack_from_int32(tensors.pop(f"{name}_packed"), kind.bits, shape)
            if zeros is not None and zeros.dtype == torch.int32:
                zeros = unpack_from_int32(zeros, kind.bits, scales.shape, packed_dim=0)
        else:
            codes = tensors.pop(name)
        if scales.ndim < 2:  # one scale for the whole tensor
            scales, zeros = scales.expand(len(codes), 1), None if zeros is None else zeros.expand(len(codes), 1)
        weights[name] = QuantizedWeight.imported(name, kind, codes, scales, zeros, tensors.pop(f"{name}_g_idx", None))
    return weights
