"""Writes a model as a GGUF file, with the `gguf` package."""

from collections import Counter
from pathlib import Path

import torch
from gguf import GGML_QUANT_VERSION, GGUFValueType, GGUFWriter, LlamaFileType
from torch import Tensor

from backends.gguf.architectures import architecture_of, describe_model
from backends.gguf.backend import GgufProgram
from backends.gguf.blocks import Q4_0, TYPES, pack
from backends.gguf.tensors import EMBEDDING, HEAD, arrange, same
from backends.gguf.vocabulary import describe_tokenizer
from runtime import bundle
from runtime.model.layers import SLAB, quantized_weights, slabs
from runtime.model.model import Model
from runtime.quantized.weights import QuantizedWeight


def add_key(writer: GGUFWriter, key: str, value: object) -> None:
    """llama.cpp wants a single whole number unsigned, which is not the package's guess."""
    kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)


def add_tensor(writer: GGUFWriter, name: str, value: Tensor | QuantizedWeight) -> None:
    if isinstance(value, QuantizedWeight):
        rows = [pack(value.rows(span)).cpu() for span in slabs(value.codes.shape, SLAB["cpu"])]
        writer.add_tensor(name, torch.cat(rows).numpy(), raw_dtype=TYPES[value.grid])
    elif value.ndim == 2:  # a matrix of a float model
        writer.add_tensor(name, value.half().contiguous().numpy())
    else:  # a convolution's weights [channels, 1, width] lose their middle axis
        writer.add_tensor(name, (value[:, 0] if value.ndim == 3 else value).float().contiguous().numpy())


def file_type(model: Model) -> LlamaFileType:
    """Only a label: each tensor states its own type."""
    grids = {weight.grid for weight in quantized_weights(model.decoder.layers).values()}
    if not grids:
        return LlamaFileType.MOSTLY_F16
    return LlamaFileType.MOSTLY_Q4_0 if Q4_0 in grids else LlamaFileType.MOSTLY_Q8_0


def write_gguf(model: Model, path: Path) -> GgufProgram:
    """A float model is written in float16, which is what llama.cpp's own quantizer starts from."""
    decoder, vocabulary = model.decoder, describe_tokenizer(model.tokenizer)
    architecture, tensors = architecture_of(decoder.config).name, arrange(decoder, len(model.tokenizer))
    tied = same(tensors[EMBEDDING], tensors[HEAD])
    if tied:
        del tensors[HEAD]

    writer = GGUFWriter(path, architecture)
    try:
        writer.add_file_type(file_type(model))
        writer.add_quantization_version(GGML_QUANT_VERSION)
        for key, value in (describe_model(decoder) | vocabulary.metadata).items():
            add_key(writer, key, value)
        for name, tensor in tensors.items():
            add_tensor(writer, name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()

    types = Counter(TYPES[each.grid].name for each in tensors.values() if isinstance(each, QuantizedWeight))
    digest = bundle.sha256(path)
    return GgufProgram(
        backend="gguf",
        longest_prompt=decoder.context - 1,
        ops_sha256=digest,
        file_sha256=digest,
        architecture=architecture,
        tensor_types=dict(types.most_common()),
        tied=tied,
        normal_form=vocabulary.normal_form,
    )
