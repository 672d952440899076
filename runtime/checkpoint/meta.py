"""A checkpoint in Meta's format or llama2.c's, presented as if it were in Hugging Face's."""

import json
import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.checkpoint.tensors import only_tensors, read_file
from runtime.model.settings import whole_number
from runtime.source import MetaFiles
from runtime.system.errors import Refusal
from runtime.system.files import read_json, refuse_lfs_pointer
from runtime.tokenizer.single_file import load_tokenizer_file
from runtime.tokenizer.tokenizer import Tokenizer

# Meta's name: Transformers' name, and the axis along which model-parallel shards split it.
NAMES = {
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "tok_embeddings": ("embed_tokens", 0),
    "norm": ("norm", None),
    "output": ("lm_head", 0),
}
REQUIRED = ("dim", "n_layers", "n_heads")
SIZES = (*REQUIRED, "n_kv_heads", "head_dim", "max_seq_len")
LARGEST_SIZE = 2**31
NUMBERS = {"norm_eps": 1e-5, "rope_theta": 10000.0, "rope_scale_factor": None}  # with their defaults
SWITCHES = ("use_scaled_rope", "use_hf_rope", "attention_qkv_bias")
# These only give sizes that the tensors show, or concern training.
IMPLIED = {"vocab_size", "hidden_dim", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "dropout"}
UNSTATED_CONTEXT = 131072  # params.json does not say; no Llama goes past this
# params.json leaves out the factor of `use_scaled_rope`. These are the published ones, by dim and n_layers.
ROPE_FACTORS = {
    (2048, 16): 32.0,  # Llama 3.2 1B
    (3072, 28): 32.0,  # Llama 3.2 3B
    (4096, 32): 8.0,  # Llama 3.1 8B
    (8192, 80): 8.0,  # Llama 3.1 and 3.3 70B
    (16384, 126): 8.0,  # Llama 3.1 405B
}
TIED_ROPE_FACTOR = 32.0  # of the releases that scale RoPE, only Llama 3.2 ties its head


def check_params(params: dict[str, Any]) -> None:
    if unknown := [
        key for key, value in params.items() if value and key not in {*SIZES, *NUMBERS, *SWITCHES, *IMPLIED}
    ]:
        raise Refusal(f"params.json sets {unknown[0]}, which is not implemented for Meta's format.")
    for key in SIZES:
        if key in REQUIRED or params.get(key) is not None:
            whole_number("params.json", key, params.get(key), LARGEST_SIZE)
    for key, default in NUMBERS.items():
        value: Any = params.get(key, default)
        if value != default and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise Refusal(f"params.json must give {key} as a number above 0, not {json.dumps(value)}.")
    for key in SWITCHES:
        if params.get(key) is not None and not isinstance(params[key], bool):
            raise Refusal(f"params.json must give {key} as true or false, not {json.dumps(params[key])}.")


def rope_factor(params: dict[str, Any], tied: bool) -> float:
    factor = params.get("rope_scale_factor") or ROPE_FACTORS.get((params["dim"], params["n_layers"]))
    if not factor and not tied:
        raise Refusal(
            "params.json sets use_scaled_rope without its factor, and the model's sizes do not show it. "
            'Add "rope_scale_factor": 32 for a model made from Llama 3.2, or 8 for one from 3.1 or 3.3.'
        )
    return factor or TIED_ROPE_FACTOR


def state_of(path: Path, content: dict[str, Any]) -> dict[str, Tensor]:
    """llama2.c keeps its tensors under `model`, with the prefix that torch.compile gives them."""
    state = content["model"] if isinstance(content.get("model"), dict) else content
    if "model.embed_tokens.weight" in state:
        raise Refusal(f"{path} is in Hugging Face's format, not Meta's. Give its folder as --model, without -c.")
    return only_tensors(path, {name.removeprefix("_orig_mod."): tensor for name, tensor in state.items()})


class MetaCheckpoint:
    folder = None

    def __init__(self, files: MetaFiles) -> None:
        self.files, path = files, Path(files.checkpoint).expanduser()
        if path.is_dir():
            raise Refusal(
                f"{path} is a folder, and -c takes a .pth or .pt file. Give a Hugging Face folder as --model "
                "(or as SOURCE), without -c, -p and -t."
            )
        numbered = re.fullmatch(r"(.*)\.\d\d(\.pth)", path.name)
        paths = [path]
        if numbered and path.exists():
            paths = sorted(
                p for p in path.parent.iterdir() if re.fullmatch(rf"{re.escape(numbered[1])}\.\d\d\.pth", p.name)
            )
        contents = [read_file(shard) for shard in paths]
        self.shards = [state_of(shard, content) for shard, content in zip(paths, contents, strict=True)]
        params = read_json(Path(files.params).expanduser()) if files.params else contents[0].get("model_args")
        if not params or not isinstance(params, dict):
            raise Refusal(f"{path} does not say what its architecture is. Give its params.json with -p.")
        self.params: dict[str, Any] = params

    @cached_property
    def tokenizer(self) -> Tokenizer:
        path = Path(self.files.tokenizer).expanduser()
        refuse_lfs_pointer(path)
        return load_tokenizer_file(path)

    def joined(self, name: str, axis: int | None) -> Tensor:
        if any(name not in shard for shard in self.shards):
            raise Refusal(f"{self.files} lacks {name}, so it is not a Llama checkpoint in Meta's format.")
        parts = [shard[name] for shard in self.shards]
        if len({part.shape for part in parts}) > 1:
            raise Refusal(f"The shards beside {self.files} are of different models: they disagree about {name}.")
        if name == "tok_embeddings.weight" and parts[0].shape[-1] != self.params["dim"]:
            axis = 1  # Llama 2 splits the embedding by channel, and Llama 3 by token
        return parts[0] if axis is None or len(parts) == 1 else torch.cat(parts, axis)

    @cached_property
    def settings(self) -> dict[str, Any]:
        params = self.params
        check_params(params)
        embedding, heads = self.joined("tok_embeddings.weight", 0), params["n_heads"]
        head_dim = params.get("head_dim") or params["dim"] // heads
        if len(self.joined("layers.0.attention.wq.weight", 0)) != heads * head_dim:
            raise Refusal(f"{self.files} does not fit params.json. Is one of its model-parallel shards missing?")
        tied = "output.weight" not in self.shards[0] or torch.equal(embedding, self.joined("output.weight", 0))
        rope = {"rope_type": "default", "rope_theta": params.get("rope_theta", NUMBERS["rope_theta"])}
        if params.get("use_scaled_rope"):
            rope |= {"rope_type": "llama3", "factor": rope_factor(params, tied)}
            rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        family = "qwen2" if params.get("attention_qkv_bias") else "llama"
        return {
            "model_type": family,
            "architectures": [f"{family.capitalize()}ForCausalLM"],
            "hidden_size": params["dim"],
            "intermediate_size": len(self.joined("layers.0.feed_forward.w1.weight", 0)),
            "num_hidden_layers": params["n_layers"],
            "num_attention_heads": heads,
            "num_key_value_heads": params.get("n_kv_heads") or heads,
            "head_dim": head_dim,
            "vocab_size": len(embedding),
            "max_position_embeddings": params.get("max_seq_len") or UNSTATED_CONTEXT,
            "rms_norm_eps": params.get("norm_eps", NUMBERS["norm_eps"]),
            "rope_parameters": rope,
            "tie_word_embeddings": tied,
            "bos_token_id": self.tokenizer.backend.bos_token_id,
            "eos_token_id": list(self.tokenizer.stop_ids) or None,
        }

    def tensors(self) -> dict[str, Tensor]:
        tensors, half = {}, self.settings["head_dim"] // 2
        for stored in self.shards[0].keys() - {"rope.freqs"}:
            layer, module, kind = re.findall(r"^(layers\.\d+\.)?(.*?)(\.\w+)?$", stored)[0]
            if module == "attention" and kind == ".mask":  # llama2.c saves its causal mask
                continue
            name, axis = NAMES.get(module, (module, None))
            tensor = self.joined(stored, axis)
            if module in ("attention.wq", "attention.wk") and not self.params.get("use_hf_rope"):
                if len(tensor) % (2 * half):
                    raise Refusal(f"{stored} in {self.files} does not fit the heads in params.json.")
                # Meta's RoPE pairs are adjacent channels. The decoder's are half a head apart.
                tensor = tensor.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
            tensors[layer + name + kind] = tensor
        return tensors
