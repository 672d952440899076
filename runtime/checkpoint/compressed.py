"""Quantized weights in the compressed-tensors format, which Transformers and vLLM read too."""

import re
from collections import defaultdict
from typing import Any

import torch
from compressed_tensors import __version__ as library_version
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.utils.match import match_name
from pydantic import BaseModel, Field, ValidationError, field_validator
from torch import Tensor

from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system.errors import Refusal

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


class Weights(BaseModel):
    num_bits: int = Field(ge=1, le=8, strict=True)
    type: str
    strategy: str


class Group(BaseModel):
    targets: list[str]
    weights: Weights | None = None
    input_activations: Any = None
    output_activations: Any = None

    @field_validator("targets")
    @classmethod
    def patterns_compile(cls, targets: list[str]) -> list[str]:
        for target in targets:
            try:
                match_name("", target)
            except re.error as error:
                raise ValueError(f"{target!r} is not a regular expression") from error
        return targets


class TransformUse(BaseModel):
    location: str


class Transform(BaseModel):
    apply: list[TransformUse] = []


class Transforms(BaseModel):
    config_groups: dict[str, Transform] = {}


class Sparsity(BaseModel):
    format: str = "dense"


class Settings(BaseModel):
    """The part of `quantization_config` that reading needs. The library's own class rejects keys of other releases."""

    config_groups: dict[str, Group] = {}
    kv_cache_scheme: Any = None
    sparsity_config: Sparsity | None = None
    transform_config: Transforms | None = None


def check_settings(stored: dict[str, Any]) -> Settings:
    try:
        settings = Settings.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise Refusal(f"config.json's quantization_config is not valid at {key}: {fault['msg']}.") from error
    groups = settings.config_groups.values()
    weights = [group.weights for group in groups if group.weights]
    transforms = (settings.transform_config or Transforms()).config_groups.values()
    unimplemented = {
        "kv_cache_scheme": settings.kv_cache_scheme,
        "sparsity_config": (settings.sparsity_config or Sparsity()).format != "dense",
        "transform_config": any("weight" not in use.location for transform in transforms for use in transform.apply),
        "input_activations": any(group.input_activations for group in groups),
        "output_activations": any(group.output_activations for group in groups),
        "weights.type": any(each.type != "int" and (each.type, each.num_bits) != ("float", 8) for each in weights),
        "weights.strategy": any(each.strategy not in ("tensor", "channel", "group") for each in weights),
    }
    if found := [key for key, used in unimplemented.items() if used]:
        raise Refusal(
            f"quantization_config has a {found[0]} that is not implemented. Only integer and fp8 weights are."
        )
    return settings


def kind_of(name: str, groups: list[Group]) -> Grid:
    """A target that names the layer, or matches it as a pattern, wins over one that names its class."""
    kind = "Embedding" if "embed_tokens" in name else "Linear"
    for matches in (name.__eq__, lambda target: match_name(name, target), kind.__eq__):
        for group in groups:
            if group.weights and any(map(matches, group.targets)):
                return Grid(group.weights.num_bits, floating=group.weights.type == "float")
    raise Refusal(f"{name} is quantized, but no group in quantization_config gives its `weights`.")


def take_weights(settings: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    """Remove each quantized layer's tensors from `tensors`, and return the layers."""
    groups, weights = list(check_settings(settings).config_groups.values()), {}
    for name in [key.removesuffix("_scale") for key in tensors if key.endswith(".weight_scale")]:
        kind = kind_of(name.removesuffix(".weight"), groups)
        try:
            weights[name] = take_weight(name, kind, tensors)
        except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise Refusal(
                f"The tensors of {name} do not fit the {kind.bits}-bit weights that quantization_config gives: {error}"
            ) from error
    return weights


def take_weight(name: str, kind: Grid, tensors: dict[str, Tensor]) -> QuantizedWeight:
    scales, zeros = tensors.pop(f"{name}_scale").float(), tensors.pop(f"{name}_zero_point", None)
    if f"{name}_packed" in tensors:
        shape, words = torch.Size(tensors.pop(f"{name}_shape").tolist()), tensors.pop(f"{name}_packed")
        codes = unpack_from_int32(words, kind.bits, shape)
        # With too few bits, unpacking would give other codes and no error.
        if pack_to_int32(codes[:1], kind.bits).shape[1] != words.shape[1]:
            raise ValueError("they are packed at another width.")
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = unpack_from_int32(zeros, kind.bits, scales.shape, packed_dim=0)
    else:
        codes = tensors.pop(name)
    if not codes.is_floating_point():
        lowest, highest = map(int, codes.aminmax())
        if kind.floating or lowest < -(2 ** (kind.bits - 1)) or highest >= 2 ** (kind.bits - 1):
            raise ValueError(f"they hold integers from {lowest} to {highest}.")
    if scales.ndim < 2:  # one scale for the whole tensor
        scales, zeros = scales.expand(len(codes), 1), None if zeros is None else zeros.expand(len(codes), 1)
    if len(scales) != len(codes) or (zeros is not None and zeros.shape != scales.shape):
        raise ValueError("the scales or zero points have another shape.")
    return QuantizedWeight.imported(name, kind, codes, scales, zeros, tensors.pop(f"{name}_g_idx", None))
