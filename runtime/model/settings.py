"""Opens a `config.json` with Transformers, and refuses the values that are out of range or not implemented."""

import copy
import json
from typing import Any

from runtime.model.families import Family
from runtime.model.rope import positive_number
from runtime.system.errors import Refusal

# Each of these changes what a model computes, and the decoder has none of them but a family's own `settings`.
UNIMPLEMENTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "rope_interleaved",
    "clip_qkv",
    "num_experts",
    "num_local_experts",
    "lm_head_bias",
    "enable_moe_block",
    "attention_k_eq_v",
    "num_kv_shared_layers",
    "hidden_size_per_layer_input",
    "per_layer_config",
)
# The most that each size may be. All are far above any published model's.
LARGEST = {
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "shared_intermediate_size": 2**20,
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**12,
    "num_key_value_heads": 2**12,
    "head_dim": 2**12,
    "vocab_size": 2**24,
    "max_position_embeddings": 2**31,
    "sliding_window": 2**31,
    "block_ff_dim": 2**20,
    "block_multiple_of": 2**20,
    "linear_num_key_heads": 2**12,
    "linear_num_value_heads": 2**12,
    "linear_key_head_dim": 2**12,
    "linear_value_head_dim": 2**12,
    "full_attention_interval": 2**10,
}
CONV_WIDTHS, WIDEST_CONV = ("conv_L_cache", "linear_conv_kernel_dim"), 16
DERIVED = ("num_key_value_heads", "head_dim", "sliding_window")  # null asks for the default
SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "conv_bias")
MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
MULTIPLIER_LIMIT = 2**16  # none may be above this, or below its inverse
# Kept from Transformers, which would build objects of them, and which stores the last, Mamba's, in a form of its own.
UNREAD = ("quantization_config", "num_labels", "dtype", "torch_dtype", "time_step_limit")


def supported(key: str, value: Any, known: Any) -> Any:
    if value not in tuple(known):
        raise Refusal(f"config.json has {key} {value!r}; supported: {', '.join(known)}.")
    return value


def whole_number(file: str, key: str, value: Any, largest: int) -> int:
    if type(value) is not int or not 1 <= value <= largest:
        raise Refusal(f"{file} must give {key} as a whole number from 1 to {largest}, not {json.dumps(value)}.")
    return value


def check_implemented(settings: dict[str, Any], family: Family) -> None:
    for key in UNIMPLEMENTED + (() if family.windows else ("sliding_window",)):
        # Image tokens may see each other both ways, which a text does not notice.
        if settings.get(key) and key not in family.settings and settings[key] != "vision":
            raise Refusal(f"config.json sets {key}, which is not implemented for {settings['model_type']}.")
    if settings.get("is_causal") is False:
        raise Refusal("config.json sets is_causal to false, and only causal attention is implemented.")


def check_values(source: dict[str, Any]) -> None:
    """Before Transformers sees them: it divides by some, and makes lists as long as others."""
    for key, largest in LARGEST.items():
        unset = source.get(key) is None or (key == "sliding_window" and source[key] == 0)
        if key in source and not (unset and key in DERIVED):
            whole_number("config.json", key, source[key], largest)
    for key in SWITCHES:
        if source.get(key) is not None and not isinstance(source[key], bool):
            raise Refusal(f"config.json must give {key} as true or false, not {json.dumps(source[key])}.")
    for key in source.keys() & CONV_WIDTHS:
        if whole_number("config.json", key, source[key], WIDEST_CONV) == 1:
            raise Refusal(f"config.json gives {key} as 1, and a convolution over one token is not implemented.")
    for key in source.keys() & {"rms_norm_eps", "norm_eps"}:
        positive_number(key, source[key], most=1)
    if "query_pre_attn_scalar" in source:
        positive_number("query_pre_attn_scalar", source["query_pre_attn_scalar"])


def multiplier(hf: Any, key: str) -> float:
    value = positive_number(key, getattr(hf, key), MULTIPLIER_LIMIT)
    if value < 1 / MULTIPLIER_LIMIT:
        raise Refusal(f"config.json gives {key} as {value}. It must be at least 1/{MULTIPLIER_LIMIT}.")
    return value


def read_settings(source: dict[str, Any], family: Family) -> Any:
    """Transformers' own object, which supplies the defaults of absent keys."""
    from transformers import AutoConfig

    check_implemented(source, family)
    check_values(source)
    try:
        hf = AutoConfig.for_model(**{k: v for k, v in copy.deepcopy(source).items() if k not in UNREAD})
    except Exception as error:  # its validators raise several unrelated types
        raise Refusal(f"config.json is not valid: {' '.join(str(error).split())}") from error
    check_implemented(vars(hf) | {"model_type": source["model_type"]}, family)  # a default may ask for experts
    return hf
