"""Merges a PEFT adapter into the tensors of its base model.

LoRA (Hu et al., 2021) trains A [r, in] and B [out, r] beside a frozen W [out, in]:

    W' = W + s B A,    s = alpha / r,  or alpha / sqrt(r) in rsLoRA (Kalajdzievski, 2023)

DoRA (Liu et al., 2024) also trains each row's length m, so row i of W' is then scaled to length m_i. An embedding is
the same with W transposed. Whole modules, and single rows of an embedding, may be trained beside these.
"""

import math
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from runtime.checkpoint import multimodal
from runtime.checkpoint.download import download
from runtime.checkpoint.hub import HubCheckpoint
from runtime.checkpoint.layout import Weights
from runtime.checkpoint.tensors import read_tensors
from runtime.system.errors import Refusal
from runtime.system.files import read_json

CONFIG, WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# A tensor's name is its module's, and then which part of that it is.
PARTS = re.compile(
    r"base_model\.model\.(.+?)\.(lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]|lora_magnitude_vector"
    r"|(?:token_adapter\.)?(?:base_layer\.(?:weight|bias)|trainable_tokens_delta)|weight|bias|A_log|dt_bias)"
)
# With any of these, the trained model is not its base plus a change to each matrix.
UNIMPLEMENTED = (
    *("layer_replication", "alora_invocation_tokens", "target_parameters", "fan_in_fan_out"),
    *("use_qalora", "use_bdlora", "arrow_config"),
)
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the other ways to start training also change the base


class Settings(BaseModel):
    """The part of adapter_config.json that merging needs."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        alpha = next((x for key, x in patterns if re.match(rf"(.*\.)?({key.pattern})$", module)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((rows for key, rows in indices.items() if module.endswith(key)), [])


def on_disk(matrix: Tensor) -> Tensor:
    """Mapped from a file, as the base's weights are. So only one merged matrix at a time takes memory."""
    with tempfile.NamedTemporaryFile(prefix="halfbyte-") as file:
        file.write(matrix.contiguous().numpy().data)
        file.flush()
        return torch.from_file(file.name, size=matrix.numel(), dtype=matrix.dtype).view(matrix.shape)


@dataclass(frozen=True)
class Adapter:
    files: HubCheckpoint

    @cached_property
    def settings(self) -> Settings:
        name = self.files.name
        if CONFIG not in self.files.file_names:
            raise Refusal(f"{name} has no {CONFIG}. Give a folder that PEFT's save_pretrained wrote.")
        stored = read_json(self.files.folder / CONFIG)
        odd = [key for key in UNIMPLEMENTED if stored.get(key)]
        odd += ["init_lora_weights"] if stored.get("init_lora_weights", True) not in PLAIN_STARTS else []
        odd += ["peft_type"] if stored.get("peft_type") != "LORA" else []
        if odd:
            raise Refusal(
                f"{name} has {odd[0]} {stored.get(odd[0])!r}, which is not implemented.\n"
                "Merge it with PEFT's merge_and_unload(), save that to a new folder, and give that folder."
            )
        try:
            return Settings.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            raise Refusal(f"{name}'s {CONFIG} is not valid at {fault['loc'][0]}: {fault['msg']}.") from error

    def own_base(self) -> HubCheckpoint:
        base, revision = self.settings.base_model_name_or_path, self.settings.revision
        remedy = f"Give the base model as --model, with --adapter {self.files.name}."
        if not base:
            raise Refusal(f"{self.files.name} is an adapter that does not name its base model. {remedy}")
        try:
            return HubCheckpoint(f"{base}@{revision}" if revision else base)
        except Refusal as error:
            error.add_note(f"That is the base model which the adapter names. {remedy}")
            raise

    @cached_property
    def modules(self) -> dict[str, dict[str, Tensor]]:
        """By a module's name in the trained model, its tensors."""
        files = self.files
        if not (name := next((name for name in WEIGHT_FILES if name in files.file_names), None)):
            raise Refusal(f"{files.name} has no {WEIGHT_FILES[0]}. Download it again.")
        if files.remote:
            download(f"{files.remote}@{files.commit}", [name])
        found: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in read_tensors([files.folder / name]).items():
            # PEFT may also save a wrapped embedding under the names that its wrapper gives to its two copies.
            if not (
                match := PARTS.fullmatch(
                    key.replace(".modules_to_save.", ".").replace(".original_module.", ".base_layer.")
                )
            ):
                raise Refusal(f"{files.name} holds {key}, which is no part of a LoRA that is implemented.")
            found[match[1]][match[2].removeprefix("token_adapter.")] = tensor
        return found

    def applied_to(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The base's config.json, with the rows of an embedding that was resized for added tokens."""
        if settings.get("quantization_config"):
            raise Refusal("An adapter is merged into float weights. Give the float base model as --model.")
        tables = (parts for module, parts in self.modules.items() if module.endswith(("embed_tokens", HEAD)))
        rows = [len(parts[key]) for parts in tables for key in ("weight", "base_layer.weight") if key in parts]
        return settings | ({"vocab_size": max(rows)} if rows else {})

    def merged(self, base: Weights, tied: bool, is_multimodal: bool) -> Weights:
        """A tied head stays as it was unless the adapter has a change for it, which is how it was trained."""
        own = {}
        for module in self.modules:
            name = (multimodal.text_name(f"{module}.") or f"{module}.").removesuffix(".")
            if name == HEAD or any(key.startswith(f"{name}.") for key in base):
                own[name] = module
            elif not is_multimodal or name.startswith("model.layers."):
                raise Refusal(f"The adapter has {module}, which the base model lacks. It is for another model.")
        tensors = dict(base)
        for name, module in own.items():  # frozen weights that were saved too, as after a resize
            parts = self.modules[module].items()
            tensors |= {f"{name}.{key.partition('.')[2]}": x for key, x in parts if key.startswith("base_layer.")}
        if tied and f"{EMBEDDING}.weight" in tensors:
            tensors.setdefault(f"{HEAD}.weight", tensors[f"{EMBEDDING}.weight"])
            if "trainable_tokens_delta" in self.modules.get(own.get(EMBEDDING, ""), ()):
                own.setdefault(HEAD, own[EMBEDDING])  # PEFT ties these rows too
        for name, module in own.items():
            try:
                self.merge(tensors, name, module)
            except (RuntimeError, KeyError, IndexError) as error:
                raise Refusal(f"The adapter's {module} does not fit the base model: {error}") from error
        return tensors

    def merge(self, tensors: dict[str, Any], name: str, module: str) -> None:
        parts = self.modules[module]
        tensors |= {f"{name}.{key}": parts[key] for key in ("weight", "bias", "A_log", "dt_bias") if key in parts}
        if "trainable_tokens_delta" in parts:  # despite its name, it holds the rows themselves
            matrix = tensors[f"{name}.weight"].to(torch.float32, copy=True)
            matrix[self.settings.trained_tokens(module)] = parts["trainable_tokens_delta"].float()
            tensors[f"{name}.weight"] = on_disk(matrix)
        is_table = any(key.startswith("lora_embedding") for key in parts)
        if not (is_table or any(key.startswith("lora_") for key in parts)):
            return
        a, b = (parts[f"lora_embedding_{x}" if is_table else f"lora_{x}.weight"].float() for x in "AB")
        scale, matrix = self.settings.scale(module, len(a)), tensors[f"{name}.weight"].float()
        matrix = torch.addmm(matrix.T if is_table else matrix, b, a, alpha=scale)
        if "lora_magnitude_vector" in parts:
            matrix *= (parts["lora_magnitude_vector"].float() / matrix.norm(dim=1))[:, None]
        tensors[f"{name}.weight"] = on_disk(matrix.T if is_table else matrix)
        if "lora_B.bias" in parts:
            tensors[f"{name}.bias"] = tensors[f"{name}.bias"].float() + scale * parts["lora_B.bias"].float()
