"""The architecture of a model, as data for the one decoder."""

import copy
import json
from dataclasses import dataclass, field, replace
from typing import Any

from runtime.model.attention import AttentionConfig
from runtime.model.block import FIRST_BRANCH, SECOND_BRANCH, BlockConfig, BranchConfig
from runtime.model.families import FAMILIES, Family
from runtime.model.mlp import MlpConfig
from runtime.model.rope import Rope, positive_number
from runtime.system.errors import Refusal

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
FULL, SLIDING = "full_attention", "sliding_attention"
LAYER_TYPES = (FULL, SLIDING)
# Each of these changes what a model computes, and the decoder has none of them.
UNIMPLEMENTED = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "rope_interleaved",
    "clip_qkv",
    "num_experts",
    "num_local_experts",
    "lm_head_bias",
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


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    dim: int
    blocks: tuple[BlockConfig, ...]
    vocab_size: int
    max_positions: int
    norm_eps: float
    embedding_scale: float
    attention_scale: float
    logits_divisor: float  # the decoder's last norm has its gain divided by this
    rope: Rope  # of the blocks that see everything
    local_rope: Rope  # of the local ones
    window: int | None  # how far those see; None if there are none
    tied: bool
    # The config.json that this was read from; a quantized checkpoint carries it on.
    source: dict[str, Any] = field(compare=False, repr=False)

    @property
    def n_layers(self) -> int:
        return len(self.blocks)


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
        if settings.get(key):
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


@dataclass(frozen=True)
class Multipliers:
    """Granite has all four, and the decoder needs no op in its blocks or head for them.

    Each branch adds r * f(norm(x)) to the stream x, where r is `residual`. The decoder holds x / r, and adds f(norm(x))
    to that. A norm gives the same for x / r as for x, once its eps is divided by r^2.
    """

    embedding: float
    attention: float
    residual: float = 1.0
    logits_divisor: float = 1.0


def read_multipliers(hf: Any, family: Family, head_dim: int) -> Multipliers:
    if family.multipliers:
        return Multipliers(*(multiplier(hf, key) for key in MULTIPLIERS))
    embedding = hf.hidden_size**0.5 if family.scaled_embedding else 1.0
    return Multipliers(embedding, attention=getattr(hf, "query_pre_attn_scalar", head_dim) ** -0.5)


def rotary_layers(hf: Any) -> list[bool]:
    """Whether each layer uses RoPE."""
    count = hf.num_hidden_layers
    if hasattr(type(hf), "position_embedding_type"):
        return [hf.position_embedding_type == "rope"] * count
    if not hasattr(type(hf), "no_rope_layers"):
        return [True] * count
    if len(hf.no_rope_layers) < count:
        raise Refusal(f"config.json must give no_rope_layers as a list of {count}, one for each layer.")
    return [bool(uses_rope) for uses_rope in hf.no_rope_layers[:count]]  # despite its name, 1 is a layer with RoPE


def mlp_width(hf: Any, family: Family) -> int:
    """LFM2 may state the width of an MLP without a gate, and leave the usual adjustment to its code."""
    width = getattr(hf, family.mlp_width_key)
    if not getattr(hf, "block_auto_adjust_ff_dim", False):
        return width
    width = 2 * width // 3
    if hf.block_ffn_dim_multiplier is None:
        return width
    width = int(positive_number("block_ffn_dim_multiplier", hf.block_ffn_dim_multiplier, most=64) * width)
    return -(-width // hf.block_multiple_of) * hf.block_multiple_of


def parse_config(source: dict[str, Any]) -> ModelConfig:
    """Read a Hugging Face `config.json`. Transformers supplies the defaults of absent keys."""
    from transformers import AutoConfig

    family = FAMILIES[supported("model_type", source.get("model_type"), FAMILIES)]
    check_implemented(source, family)
    check_values(source)
    try:
        hf = AutoConfig.for_model(**{k: v for k, v in copy.deepcopy(source).items() if k not in UNREAD})
    except Exception as error:  # its validators raise several unrelated types
        raise Refusal(f"config.json is not valid: {' '.join(str(error).split())}") from error
    check_implemented(vars(hf) | {"model_type": source["model_type"]}, family)  # a default may ask for experts
    kv_heads = hf.num_key_value_heads or hf.num_attention_heads
    if hf.num_attention_heads % kv_heads:
        raise Refusal("config.json: num_attention_heads must be a multiple of num_key_value_heads.")

    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    if whole_number("config.json", "head_dim", head_dim, LARGEST["head_dim"]) % 2:
        raise Refusal(f"config.json gives a head_dim of {head_dim}. It must be even, since RoPE turns pairs.")
    window = getattr(hf, "sliding_window", None)
    kinds = getattr(hf, "layer_types", None) or [SLIDING if window else FULL] * hf.num_hidden_layers
    if not isinstance(kinds, list) or len(kinds) != hf.num_hidden_layers:
        raise Refusal(f"config.json must give layer_types as a list of {hf.num_hidden_layers}, one for each layer.")
    known = (*LAYER_TYPES, *family.other_mixers)
    windowed = tuple(supported("layer_types", kind, known) == SLIDING for kind in kinds)
    if any(windowed):
        whole_number("config.json", "sliding_window", window, LARGEST["sliding_window"])
    if not isinstance(hf.rope_parameters, dict):
        raise Refusal(f"config.json must give rope_parameters as an object, not {hf.rope_parameters!r}.")
    rope, local_rope = (
        Rope.parse(hf.rope_parameters.get(kind, hf.rope_parameters), head_dim, hf.max_position_embeddings)
        for kind in (FULL, SLIDING)
    )
    if rope.dims != head_dim and not family.partial_rotary:
        raise Refusal(f"config.json sets partial_rotary_factor, which is not implemented for {source['model_type']}.")
    activation_key = "hidden_activation" if hasattr(type(hf), "hidden_activation") else "hidden_act"
    attention_bias = getattr(hf, "attention_bias", False) and hasattr(type(hf), "attention_bias")
    activation = supported(activation_key, getattr(hf, activation_key, "silu"), ACTIVATIONS)
    multipliers = read_multipliers(hf, family, head_dim)

    def block(kind: str, rotary: bool) -> BlockConfig:
        local = kind == SLIDING
        turning = local_rope if local else rope
        attention = AttentionConfig(
            n_heads=hf.num_attention_heads,
            n_kv_heads=kv_heads,
            head_dim=head_dim,
            scale=multipliers.attention,
            rope=turning if rotary else Rope.still(head_dim),
            window=window if local else None,
            qk_norm=family.qk_norm,
            qkv_bias=family.qkv_bias or attention_bias,
            o_bias=attention_bias,
            gated=family.gated_attention,
        )
        mlp = MlpConfig(mlp_width(hf, family), activation, getattr(hf, "mlp_bias", False))
        first = BranchConfig(FIRST_BRANCH, attention, family.out_norms)
        if kind in family.other_mixers:
            name, read = family.other_mixers[kind]
            first = BranchConfig(replace(FIRST_BRANCH, mixer=name), read(hf))
        return BlockConfig((first, BranchConfig(SECOND_BRANCH, mlp, family.out_norms)), local)

    return ModelConfig(
        family=family,
        dim=hf.hidden_size,
        blocks=tuple(map(block, kinds, rotary_layers(hf), strict=True)),
        vocab_size=hf.vocab_size,
        max_positions=min(hf.max_position_embeddings, rope.longest or hf.max_position_embeddings),
        norm_eps=getattr(hf, family.norm_eps_key) / multipliers.residual**2,
        embedding_scale=multipliers.embedding / multipliers.residual,
        attention_scale=multipliers.attention,
        logits_divisor=multipliers.logits_divisor,
        rope=rope,
        local_rope=local_rope,
        window=window if any(windowed) else None,
        tied=hf.tie_word_embeddings,
        source=source,
    )
