"""Reads the tensor files of a Hugging Face folder."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from runtime.errors import Refusal
from runtime.files import read_json

WEIGHTS = "model.safetensors"


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """All tensors, under the decoder's names."""
    index = folder / f"{WEIGHTS}.index.json"
    names = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else [WEIGHTS]
    tensors: dict[str, Tensor] = {}
    for name in names:
        try:
            tensors |= load_file(folder / name)
        except FileNotFoundError as error:
            raise Refusal(f"{folder} has no {name}.") from error
        except SafetensorError as error:
            raise Refusal(f"{folder / name} is damaged or cut short ({error}). Download it again.") from error
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def stored_name(name: str) -> str:
    """The name that Transformers gives to one of the decoder's modules or tensors."""
    return name if name.startswith("lm_head") else f"model.{name}"
