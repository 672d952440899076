"""Which of a checkpoint's files hold its weights."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor

from runtime.checkpoint.tensors import read_tensors
from runtime.system.errors import Refusal
from runtime.system.files import read_json, write_json

INDEX = ".index.json"
SHARD_NUMBER = re.compile(r"-\d+(?=-of-\d+\.)")
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin")
# AutoGPTQ named its file after the settings, as in gptq_model-4bit-128g.safetensors. Transformers does not look for it.
GPTQ_FILES = ("gptq_model*.safetensors", "model*.safetensors", "gptq_model*.bin")
COMPARED_ROWS = 64  # of each tensor, evenly spaced, so that a second copy of a big model is not read whole


def transformers_choice(names: Collection[str], explicit: str | None) -> str | None:
    """The weights file or index that Transformers would open, among files with these names.

    It chooses in a folder of empty stand-ins, so the same call serves a hub repository before any weights are fetched.
    `explicit` is config.json's `transformers_weights`.
    """
    candidates = [name for name in names if name.endswith((".safetensors", ".bin", INDEX))]
    if candidates == ["model.safetensors"]:  # nothing to choose, so the slow import is spared
        return candidates[0]
    from transformers.modeling_utils import _get_resolved_checkpoint_files

    with tempfile.TemporaryDirectory() as folder:
        for name in candidates:
            if name.endswith(INDEX):  # lists itself, so that the answer names the index
                write_json(Path(folder, name), {"metadata": {}, "weight_map": {"": name}})
            else:
                Path(folder, name).touch()
        try:
            chosen, _ = _get_resolved_checkpoint_files(
                folder,
                variant=None,
                gguf_file=None,
                use_safetensors=None,
                user_agent=None,
                is_remote_code=False,
                transformers_explicit_filename=explicit,
            )
        except OSError, ValueError:  # it found none
            return None
    return Path(chosen[0]).name


def shards_in(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not shards or not all(isinstance(shard, str) for shard in shards):
        raise Refusal(f"{index} must have a weight_map from each tensor's name to its file's. Download it again.")
    return sorted({Path(shard).name for shard in shards})


def sets_of_shards(names: Iterable[str], patterns: Iterable[str]) -> list[list[str]]:
    """The files that match, with those that differ only in their shard number put together."""
    sets = defaultdict(list)
    for name in sorted(names):
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            sets[SHARD_NUMBER.sub("", name)].append(name)
    return list(sets.values())


def older_gptq_files(names: Collection[str]) -> list[str]:
    sets = sets_of_shards(names, GPTQ_FILES)
    sets = [files for files in sets if files[0].endswith(".safetensors")] or sets
    if len(sets) > 1:
        raise two_models(sets[0], sets[1])
    return sets[0] if sets else []


def two_models(files: list[str], others: list[str]) -> Refusal:
    one, other = (names[0] + (" with its other shards" if len(names) > 1 else "") for names in (files, others))
    return Refusal(
        f"The checkpoint holds two different models: {one}, and {other}. Move the one that you do not mean elsewhere."
    )


def refuse_second_model(folder: Path, names: Collection[str], chosen: list[str], tensors: dict[str, Tensor]) -> None:
    """A folder with two whole models that differ does not say which one is meant."""
    for files in sets_of_shards(set(names) - set(chosen), WEIGHT_FILES):
        try:
            spare = read_tensors(folder / name for name in files)
        except Refusal:  # such as a pointer to a file that was never pulled
            continue
        whole = modules(spare) >= modules(tensors)
        if whole and not all(same_values(tensors[name], spare[name]) for name in tensors.keys() & spare.keys()):
            raise two_models(chosen, files)


def modules(tensors: dict[str, Tensor]) -> set[str]:
    """The layers that these tensors belong to, less those that a save may leave out."""
    return {name.rpartition(".")[0] for name in tensors if "lm_head" not in name and "rotary_emb" not in name}


def same_values(one: Tensor, other: Tensor) -> bool:
    """Equal, or as near as saving in two float types leaves them."""
    if one.shape != other.shape:
        return False
    if one.ndim > 1:
        step = max(1, len(one) // COMPARED_ROWS)
        one, other = one[::step], other[::step]
    types = {tensor.dtype for tensor in (one, other) if tensor.is_floating_point()}
    if len(types) < 2:
        return torch.allclose(one.double(), other.double(), rtol=0, atol=0, equal_nan=True)
    rounding = max(torch.finfo(dtype).eps for dtype in types)
    smallest = rounding * max(torch.finfo(dtype).tiny for dtype in types)
    return torch.allclose(one.double(), other.double(), rtol=rounding, atol=smallest, equal_nan=True)
