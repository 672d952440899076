"""A checkpoint in Meta's format or llama2.c's, presented as if it were in Hugging Face's."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.checkpoint.tensors import read_file
from runtime.errors import Refusal
from runtime.files import read_json
from runtime.source import MetaFiles
from runtime.tokenizer import Tokenizer
from runtime.tokenizer_files import load_tokenizer_file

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
SIZES = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "max_seq_len")
READ: dict[str, tuple[str, tuple[type, ...]]] = dict.fromkeys(SIZES, ("a whole number", (int,)))
READ |= dict.fromkeys(("norm_eps", "rope_theta", "rope_scale_factor"), ("a number", (int, float)))
READ |= dict.fromkeys(("use_scaled_rope", "use_hf_rope", "attention_qkv_bias"), ("true or false", (bool,)))
# These only give sizes that the tensors show, or concern training.
IMPLIED = {"vocab_size", "hidden_dim", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "dropout"}
UNSTATED_CONTEXT = 131072  # params.json does not say; no Llama goes past this


class MetaCheckpoint:
    folder = None

    def __init__(self, files: MetaFiles) -> None:
        self.files, path = files, Path(files.checkpoint).expanduser()
        numbered = re.fullmatch(r"(.*)\.\d\d(\.pth)", path.name)
        paths = [path]
        if numbered and path.exists():
            paths = sorted(
                p for p in path.parent.iterdir() if re.fullmatch(rf"{re.escape(numbered[1])}\.\d\d\.pth", p.name)
            )
        contents = [read_file(shard) for shard in paths]
        params = read_json(Path(files.params).expanduser()) if files.params else contents[0].get("model_args")
        if not params:
            raise Refusal(f"{path} does not say what its architecture is. Give its params.json with -p.")
        self.params: dict[str, Any] = params
        states = (content.get("model", content) for content in contents)
        self.shards = [{name.removeprefix("_orig_mod."): t for name, t in state.items()} for state in states]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer_file(Path(self.files.tokenizer).expanduser())

    def joined(self, name: str, axis: int | None) -> Tensor:
        if any(name not in shard for shard in self.shards):
            raise Refusal(f"{self.files} lacks {name}, so it is not a Llama checkpoint in Meta's format.")
        parts = [shard[name] for shard in self.shards]
        if name == "tok_embeddings.weight" and parts[0].shape[1] != self.params["dim"]:
            axis = 1  # Llama 2 splits the embedding by channel, and Llama 3 by token
        return parts[0] if axis is None or len(parts) == 1 else torch.cat(parts, axis)

    @cached_property
    def settings(self) -> dict[str, Any]:
        params = self.params
        if unknown := [key for key, value in params.items() if value and key not in {*READ, *IMPLIED}]:
            raise Refusal(f"params.json sets {unknown[0]}, which is not implemented for Meta's format.")
        for key, (kind, types) in READ.items():
            given = params.get(key) is not None or (key in params and key in ("norm_eps", "rope_theta"))
            if (given or key in SIZES[:3]) and type(params.get(key)) not in types:
                raise Refusal(f"params.json must give {key} as {kind}, not {json.dumps(params.get(key))}.")
        embedding, heads = self.joined("tok_embeddings.weight", 0), params["n_heads"]
        head_dim = params.get("head_dim") or params["dim"] // heads
        if len(self.joined("layers.0.attention.wq.weight", 0)) != heads * head_dim:
            raise Refusal(f"{self.files} does not fit params.json. Is one of its model-parallel shards missing?")
        tied = "output.weight" not in self.shards[0] or torch.equal(embedding, self.joined("output.weight", 0))
        rope = {"rope_type": "default", "rope_theta": float(params.get("rope_theta", 10000))}
        if params.get("use_scaled_rope"):
            # params.json leaves the factor out. It is 8 for Llama 3.1, and 32 for 3.2, which alone ties its head.
            rope |= {"rope_type": "llama3", "factor": float(params.get("rope_scale_factor") or (32 if tied else 8))}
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
            "rms_norm_eps": params.get("norm_eps", 1e-5),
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
                tensor = (
                    tensor.unflatten(0, (-1, half, 2)).transpose(1, 2).flatten(0, 2)
                )  # RoPE pairs: adjacent to split
            tensors[layer + name + kind] = tensor
        return tensors
