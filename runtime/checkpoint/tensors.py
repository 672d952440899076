"""Reads one file of tensors. A pickle is read with `weights_only`, so it cannot run code."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from runtime.system.errors import Refusal
from runtime.system.files import refuse_lfs_pointer, starts_with


def is_gguf(path: Path) -> bool:
    return starts_with(path, b"GGUF")


def gguf_refusal(name: str | Path) -> Refusal:
    return Refusal(
        f"{name} is in llama.cpp's GGUF format, which is not read. Give the Hugging Face model that it was made from."
    )


def torchao_refusal(name: str | Path) -> Refusal:
    return Refusal(
        f"{name} was quantized by torchao, and is read only beside a config.json whose quantization_config says so."
    )


def read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"{path} does not exist.")
    refuse_lfs_pointer(path)
    if is_gguf(path):
        raise gguf_refusal(path)
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if "torchao." in str(error):  # it names the class that it would not load
            raise torchao_refusal(path) from error
        raise Refusal(
            f"{path} is damaged, or holds more than tensors and could run code. It was not loaded."
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # a broken pickle fails with whichever type its bytes lead to
        raise Refusal(f"{path} is damaged or cut short. Download it again.") from error
    if not isinstance(content, dict) or not all(isinstance(name, str) for name in content):
        raise Refusal(f"{path} does not hold named tensors.")
    return content


def only_tensors(path: Path, content: dict[str, Any], torchao: bool = False) -> dict[str, Tensor]:
    for name, value in content.items():
        # Once torchao is imported, its pickles load. In safetensors, it stores each weight as several parts.
        if not torchao and (type(value).__module__.startswith("torchao.") or name.endswith("._weight_qdata")):
            raise torchao_refusal(path)
        if not isinstance(value, Tensor):
            raise Refusal(f"{path} holds {name!r}, which is not a tensor. Save the model's state_dict() alone.")
    return content


def read_tensors(paths: Iterable[Path]) -> dict[str, Tensor]:
    """The tensors of all these shards."""
    return {name: tensor for path in paths for name, tensor in only_tensors(path, read_file(path)).items()}
