"""A checkpoint in Hugging Face's layout, in a folder or on the hub."""

import glob
import os
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from runtime.checkpoint import gptq, multimodal, weight_files
from runtime.checkpoint.download import download, hub_files
from runtime.checkpoint.tensors import gguf_refusal, is_gguf, read_tensors
from runtime.system.errors import Refusal
from runtime.system.files import read_json, refuse_lfs_pointer
from runtime.tokenizer.tokenizer import Tokenizer, load_tokenizer

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")


class HubCheckpoint:
    """Weights are fetched last, so that a bad request fails before a long download."""

    def __init__(self, name: str) -> None:
        path = Path(os.path.expanduser(name))
        if path.is_file():
            if is_gguf(path):
                raise gguf_refusal(name)
            raise Refusal(f"{name} is a file. Give the folder that holds it, or give a .pth or .pt with -c.")
        self.name = name
        self.remote = None if path.is_dir() else name.partition("@")[0]
        self.folder = download(name, SMALL_FILES) if self.remote else path

    @property
    def commit(self) -> str | None:
        """Of a checkpoint from the hub, whose cache names each snapshot by its commit."""
        return self.folder.name if self.remote else None

    @cached_property
    def file_names(self) -> set[str]:
        """For a hub id, these include the files that have not been fetched."""
        present = {path.name for path in self.folder.iterdir() if path.is_file()}
        return present | hub_files(self.remote, self.folder.name) if self.remote else present

    @cached_property
    def settings(self) -> dict[str, Any]:
        """config.json. All that can be refused without the weights is refused here."""
        if "config.json" not in self.file_names:
            raise self.lacking("config.json")
        settings = read_json(self.folder / "config.json")
        settings.pop("transformers_weights", None)  # true of this folder, but not of one saved from it
        if "quantize_config.json" in self.file_names and not settings.get("quantization_config"):
            settings["quantization_config"] = {"quant_method": "gptq"} | read_json(self.folder / "quantize_config.json")
        if settings.get("quantization_config"):
            self.check_quantization(settings["quantization_config"])
        return multimodal.text_settings(settings) if self.is_multimodal else settings

    @property
    def has_adapter(self) -> bool:
        return any(name.startswith(("adapter_model.", "adapter_config.")) for name in self.file_names)

    @property
    def has_weights(self) -> bool:
        """Those of a whole model."""
        return any(fnmatchcase(name, form) for name in self.file_names for form in MODEL_FILES)

    @property
    def has_tokenizer(self) -> bool:
        return not self.file_names.isdisjoint(TOKENIZER_FILES)

    @cached_property
    def is_multimodal(self) -> bool:
        return multimodal.is_multimodal(read_json(self.folder / "config.json"))

    def check_quantization(self, quantization: Any) -> None:
        if not isinstance(quantization, dict):
            raise Refusal(f"config.json must give quantization_config as an object, not {quantization!r}.")
        method = quantization.get("quant_method")
        if method in ("gptq", "auto-round"):
            gptq.check_settings(quantization)
        elif method == "compressed-tensors":
            from runtime.checkpoint import compressed

            compressed.check_settings(quantization)
        elif method != "torchao":
            found = f"quant_method {method!r}" if method else "a quantization_config with no quant_method"
            raise Refusal(
                f"config.json has {found}; supported: compressed-tensors, gptq, auto-round, torchao. "
                "Give the float model that it was made from."
            )

    def lacking(self, wanted: str) -> Refusal:
        """Says what the checkpoint is instead, if its files show that."""
        names = sorted(self.file_names)
        if any(name.lower().endswith(".gguf") for name in names):
            return gguf_refusal(self.name)
        if "params.json" in names or any(name.endswith((".pth", ".pt")) for name in names):
            return Refusal(f"{self.name} has no {wanted}. For Meta's format, give -c, -p and -t.")
        spare = [name for name in names if name.endswith(".safetensors") and wanted != "config.json"]
        if spare:
            return Refusal(f"{self.name} has no {wanted}. Rename {spare[0]}, or add its index if it is a shard.")
        return Refusal(f"{self.name} has no {wanted}. Give a folder that Transformers' save_pretrained wrote.")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        for name in self.file_names.intersection(TOKENIZER_FILES):
            refuse_lfs_pointer(self.folder / name)
        return load_tokenizer(self.folder)

    def chosen_files(self) -> list[str]:
        """The names of the files that hold the weights."""
        explicit = read_json(self.folder / "config.json").get("transformers_weights")
        if explicit is not None and (not isinstance(explicit, str) or explicit not in self.file_names):
            raise Refusal(f"config.json has transformers_weights {explicit!r}, and {self.name} has no such file.")
        names, refusal = set(self.file_names), self.lacking("model.safetensors or pytorch_model.bin")
        while chosen := weight_files.transformers_choice(names, explicit):
            files = weight_files.shards_in(self.folder / chosen) if chosen.endswith(weight_files.INDEX) else [chosen]
            missing = [name for name in files if name not in names]
            if not missing:
                return files
            refusal = Refusal(f"{self.name} lacks {missing[0]}, which {chosen} lists. Download it again.")
            if missing != files or explicit:
                raise refusal
            names.remove(chosen)  # a download of one format alone leaves the other's index, with none of its shards
        if self.settings.get("quantization_config") and (files := weight_files.older_gptq_files(names)):
            return files
        raise refusal

    def tensors(self) -> dict[str, Tensor]:
        files = self.chosen_files()
        if self.remote:  # by commit, since the branch may have moved since config.json came
            download(f"{self.remote}@{self.commit}", [glob.escape(name) for name in files])
        if (self.settings.get("quantization_config") or {}).get("quant_method") == "torchao":
            from runtime.checkpoint import torchao_weights  # slow to import

            return torchao_weights.read_tensors(self.folder / name for name in files)
        tensors = read_tensors(self.folder / name for name in files)
        if not self.remote:
            weight_files.refuse_second_model(self.folder, self.file_names, files, tensors)
        return tensors
