"""Reads one file of tensors. A pickle is read with `weights_only`, so it cannot run code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from runtime.errors import Refusal


def read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise Refusal(f"{path} does not exist.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise Refusal(
            f"{path} is damaged, or holds more than tensors and could run code. It was not loaded."
        ) from error
    except (SafetensorError, RuntimeError, EOFError, IndexError, KeyError) as error:
        raise Refusal(f"{path} is damaged or cut short. Download it again.") from error
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold named tensors.")
    return content
