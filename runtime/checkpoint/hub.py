"""A checkpoint in Hugging Face's layout, in a folder or on the hub."""

from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from runtime.checkpoint.tensors import read_file
from runtime.errors import Refusal
from runtime.files import read_json
from runtime.tokenizer import Tokenizer, load_tokenizer

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# In order of preference. A repository often holds the same weights in several of these.
WEIGHT_FILES = ("model*.safetensors", "gptq_model*.safetensors", "pytorch_model*.bin")


def download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    repository, _, revision = name.partition("@")
    try:
        found = snapshot_download(repository, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*")
    except HFValidationError as error:
        raise Refusal(f"{name} is neither a folder nor a Hugging Face id.") from error
    except OSError as error:
        raise Refusal(
            f"{name} is not a folder, and Hugging Face did not serve it: {str(error).strip().splitlines()[0]}\n"
            "Check the name, and run `hf auth login` if the model is gated."
        ) from error
    return Path(str(found))


class HubCheckpoint:
    """Weights are fetched last, so that a bad request fails before a long download."""

    def __init__(self, name: str) -> None:
        path = Path(name).expanduser()
        if path.is_file():
            raise Refusal(f"{name} is a file. Give the folder that holds it, or give a .pth or .pt with -c.")
        self.remote = None if path.is_dir() else name
        self.folder = download(name, SMALL_FILES) if self.remote else path

    @property
    def commit(self) -> str | None:
        """Of a checkpoint from the hub, whose cache names each snapshot by its commit."""
        return self.folder.name if self.remote else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        if not (self.folder / "config.json").exists():
            raise Refusal(f"{self.folder} has no config.json. For Meta's format, give -c, -p and -t.")
        settings, older = read_json(self.folder / "config.json"), self.folder / "quantize_config.json"
        if older.exists() and not settings.get("quantization_config"):
            settings["quantization_config"] = {"quant_method": "gptq"} | read_json(older)
        return settings

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder)

    def tensors(self) -> dict[str, Tensor]:
        for pattern in WEIGHT_FILES:
            folder = download(self.remote, [pattern]) if self.remote else self.folder
            index = folder / f"{pattern.replace('*', '')}.index.json"
            files = sorted(folder.glob(pattern))
            if files and index.exists():
                files = [folder / Path(name).name for name in sorted(set(read_json(index)["weight_map"].values()))]
            if files:
                return {name: tensor for file in files for name, tensor in read_file(file).items()}
        raise Refusal(f"{self.remote or self.folder} has no model.safetensors or pytorch_model.bin.")
