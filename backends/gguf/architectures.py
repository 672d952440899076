"""For each of our families, the architecture of llama.cpp's that computes the same, and the settings that it reads.

An architecture is code there, and fixes much that a config.json may vary. What it cannot follow is refused here.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runtime.model.attention import Attention, AttentionConfig
from runtime.model.config import ModelConfig
from runtime.model.decoder import Decoder
from runtime.model.delta_net import DeltaNet
from runtime.model.mlp import Mlp
from runtime.model.rope import FIRST_CONTEXT, Rope
from runtime.model.short_conv import ShortConv
from runtime.system.errors import Refusal

Settings = dict[str, Any]  # by key, without the architecture's prefix

GELU = "gelu_pytorch_tanh"
YARN_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
SMOLLM3_PERIOD = 4  # the last layer of each so many has no RoPE


@dataclass(frozen=True)
class Architecture:
    name: str
    own_settings: Callable[[Decoder], Settings] = lambda decoder: {}
    activation: str = "silu"
    adjacent_pairs: bool = False  # RoPE turns channels 2i and 2i + 1, where ours turns i and i + D/2
    rope_tensors: tuple[str, ...] = ()  # these hold a divisor for each pair's rate, which expresses any scaling
    windows: bool = False
    square_attention: bool = False  # the heads together must be as wide as the stream
    biases: tuple[str, ...] = ()  # the layers that may have one
    score_scale: Callable[[Decoder], float] | None = None  # what it uses, where that need not be the model's
    names: Mapping[str, str] = field(default_factory=dict)  # where it differs from `tensors.NAMES`


def cannot(what: str, remedy: str = "Use -qmode 8da4w or 16a4w.") -> Refusal:
    return Refusal(f"llama.cpp cannot run this model: {what}. {remedy}")


def attention_config(decoder: Decoder) -> AttentionConfig:
    if not (attentions := decoder.mixers(Attention)):
        raise cannot("it has no attention layer")
    return attentions[0].config


def period_of(marked: list[bool], what: str) -> int:
    """For a pattern that llama.cpp can only give as "the last layer of each so many"."""
    period = marked.index(True) + 1 if True in marked else len(marked) + 1
    if marked != [(index + 1) % period == 0 for index in range(len(marked))]:
        raise cannot(f"its {what} are not evenly spaced")
    return period


def granite(decoder: Decoder) -> Settings:
    """The decoder has the residual's and the logits' multipliers in its embedding's scale and its norms already."""
    return {
        "embedding_scale": float(decoder.config.embedding_scale),
        "attention.scale": float(decoder.config.attention_scale),
        "logit_scale": 1.0,
        "rope.scaling.finetuned": attention_config(decoder).rope.dims > 0,  # which turns RoPE on
    }


def smollm3(decoder: Decoder) -> Settings:
    for index, attention in enumerate(decoder.mixers(Attention), 1):
        if (attention.config.rope.dims == 0) != (index % SMOLLM3_PERIOD == 0):
            raise cannot(f"its no_rope_layers are not each {SMOLLM3_PERIOD}th layer")
    return {}


def local_layers(config: ModelConfig) -> Settings:
    if config.local_rope.kind != "default":
        raise cannot(f"its sliding layers have rope_type {config.local_rope.kind!r}")
    return {"attention.sliding_window": config.window, "rope.freq_base_swa": config.local_rope.theta}


def gemma3(decoder: Decoder) -> Settings:
    config = decoder.config
    if not config.window:
        return {}
    if config.rope.kind == "yarn":
        raise cannot("it has YaRN in some layers only")
    period = period_of([not block.local for block in config.blocks], "full_attention layers")
    return local_layers(config) | {"attention.sliding_window_pattern": period}


def gemma3_score_scale(decoder: Decoder) -> float:
    """llama.cpp takes any model of 62 layers for the 27B one, which scales by another size."""
    config, attention = decoder.config, attention_config(decoder)
    return (config.dim // attention.n_heads if config.n_layers == 62 else attention.head_dim) ** -0.5


def gemma4(decoder: Decoder) -> Settings:
    config = decoder.config
    local = [block.local for block in config.blocks]
    if not config.window or all(local):
        raise cannot("it does not have both sliding and full layers")
    if config.shares_caches and local[: -config.borrowing_layers][-2:] != [True, False]:
        raise cannot("its last two layers with a cache are not a sliding one and then a full one")
    sizes = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return {
        **local_layers(config),
        **dict.fromkeys(sizes, config.local_rope.head_dim),
        "attention.sliding_window_pattern": local,
        "attention.shared_kv_layers": config.borrowing_layers,
        "embedding_length_per_layer_input": config.layer_input_width,
        "final_logit_softcapping": float(config.logit_cap or 0),
    }


def lfm2(decoder: Decoder) -> Settings:
    """A layer with no key-value heads is a convolution."""
    heads = attention_config(decoder).n_kv_heads
    mixers = [block.branches[0].mixer for block in decoder.blocks]
    return {
        "attention.head_count_kv": [heads if isinstance(mixer, Attention) else 0 for mixer in mixers],
        "shortconv.l_cache": max((each.conv.weight.shape[-1] for each in decoder.mixers(ShortConv)), default=2),
    }


def qwen35(decoder: Decoder) -> Settings:
    if not (nets := decoder.mixers(DeltaNet)):
        raise cannot("it has no linear_attention layer")
    net, pairs = nets[0].config, decoder.config.rope.dims // 2
    if net.key_dim != net.value_dim:
        raise cannot("its linear_key_head_dim and linear_value_head_dim differ")
    attends = [isinstance(block.branches[0].mixer, Attention) for block in decoder.blocks]
    return {
        "full_attention_interval": period_of(attends, "full_attention layers"),
        # M-RoPE deals the pairs out to three axes in turn. In a text, all have the same position.
        "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        "ssm.conv_kernel": net.conv_width,
        "ssm.state_size": net.key_dim,
        "ssm.group_count": net.n_key_heads,
        "ssm.time_step_rank": net.n_heads,
        "ssm.inner_size": net.n_heads * net.value_dim,
    }


QKV = ("q_proj", "k_proj", "v_proj")
EVERY_LAYER = (*QKV, "o_proj", "gate_proj", "up_proj", "down_proj")
FREQUENCIES = ("rope_freqs",)
LLAMA = Architecture("llama", adjacent_pairs=True, rope_tensors=FREQUENCIES, biases=EVERY_LAYER)
GRANITE = Architecture("granite", granite, adjacent_pairs=True, rope_tensors=FREQUENCIES, biases=EVERY_LAYER)

# By `model_type`.
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "ministral3": LLAMA,  # within the context that we allow it, where its queries do not grow yet
    "granite": GRANITE,
    "granitemoehybrid": GRANITE,
    "smollm3": Architecture("smollm3", smollm3, adjacent_pairs=True, biases=QKV),
    "qwen2": Architecture("qwen2", square_attention=True, biases=QKV),
    "qwen3": Architecture("qwen3"),
    "phi3": Architecture(
        "phi3",
        rope_tensors=("rope_factors_long", "rope_factors_short"),
        square_attention=True,
        names={f"self_attn.{name}": "attn_qkv" for name in QKV} | {"mlp.gate_proj": "ffn_up"},
    ),
    "gemma3_text": Architecture("gemma3", gemma3, GELU, windows=True, score_scale=gemma3_score_scale),
    "gemma4_text": Architecture("gemma4", gemma4, GELU, rope_tensors=FREQUENCIES, windows=True),
    "lfm2": Architecture("lfm2", lfm2, square_attention=True, names={"norm": "token_embd_norm"}),
    "qwen3_5_text": Architecture("qwen35", qwen35, names={"post_attention_layernorm": "post_attention_norm"}),
}


def architecture_of(config: ModelConfig) -> Architecture:
    if (family := config.source["model_type"]) not in ARCHITECTURES:
        raise cannot(f"GGUF is not written for {family}, only for {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[family]


def check_layers(decoder: Decoder, architecture: Architecture) -> None:
    config, attention = decoder.config, attention_config(decoder)
    for mlp in decoder.mixers(Mlp):
        if mlp.config.activation != architecture.activation:
            raise cannot(f"it has {mlp.config.activation}, and {architecture.name} there has {architecture.activation}")
    if config.window and config.window < decoder.context and not architecture.windows:
        raise cannot(f"{architecture.name} has no sliding window there", f"Lower --max_seq_len to {config.window}.")
    if architecture.square_attention and attention.n_heads * attention.head_dim != config.dim:
        raise cannot("its heads together are not as wide as its hidden_size")
    for name, _ in decoder.named_parameters():
        layer, _, kind = name.rpartition(".")
        if kind == "bias" and layer.rpartition(".")[2] not in architecture.biases:
            raise cannot(f"{layer} has a bias, which {architecture.name} there has not")


def rope_scaling(rope: Rope, architecture: Architecture) -> Settings:
    scaling = rope.scaling
    gain = float(scaling.get("attention_factor", 1))
    if rope.kind == "default":
        return {}
    if architecture.rope_tensors and not (architecture.windows and gain != 1):  # the gain would reach every layer
        return {"attn_factor": gain}
    if rope.kind == "linear":
        return {"type": "linear", "factor": float(scaling["factor"])}
    is_plain_yarn = rope.kind == "yarn" and all(scaling[key] == value for key, value in YARN_FIXED.items())
    if is_plain_yarn and scaling["factor"] >= 1 and not architecture.rope_tensors:
        return {
            "type": "yarn",
            "factor": float(scaling["factor"]),
            "original_context_length": int(scaling[FIRST_CONTEXT]),
            "attn_factor": gain / (1 + 0.1 * math.log(scaling["factor"])),  # over the gain that it applies by itself
        }
    raise cannot(f"{architecture.name} there has no rope_type {rope.kind!r} with these settings")


def describe_model(decoder: Decoder) -> Settings:
    """By full key. The context is the one that was checked, and that the rotary rates were chosen for."""
    config, architecture = decoder.config, architecture_of(decoder.config)
    check_layers(decoder, architecture)
    attention, widths = attention_config(decoder), [mlp.config.hidden_dim for mlp in decoder.mixers(Mlp)]
    settings = {
        "context_length": decoder.context,
        "embedding_length": config.dim,
        "block_count": config.n_layers,
        "feed_forward_length": widths if len(set(widths)) > 1 else widths[0],
        "attention.head_count": attention.n_heads,
        "attention.head_count_kv": attention.n_kv_heads,
        "attention.key_length": config.rope.head_dim,
        "attention.value_length": config.rope.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.norm_eps),
        "rope.dimension_count": config.rope.dims,
        "rope.freq_base": config.rope.theta,
        **{f"rope.scaling.{key}": value for key, value in rope_scaling(config.rope, architecture).items()},
        **architecture.own_settings(decoder),
    }
    return {f"{architecture.name}.{key}": value for key, value in settings.items()}
