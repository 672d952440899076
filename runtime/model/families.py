"""What each `model_type` implies, beyond the numbers in its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runtime.model.delta_net import DeltaNetConfig
from runtime.model.mixer import MixerConfig
from runtime.model.short_conv import ShortConvConfig


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False  # always, whatever attention_bias says
    qk_norm: bool = False
    out_norms: bool = False  # attention and the MLP are normalised before they join the residual stream
    norm_offset: float = 0.0  # checkpoints store each norm's gain less this
    plain_gain: str | None = None  # but for the gains whose names end so
    norm_eps_key: str = "rms_norm_eps"
    gated_attention: bool = False
    value_norm: bool = False
    unscaled_scores: bool = False
    scaled_blocks: bool = False
    settings: tuple[str, ...] = ()  # those that it has, of the ones that are refused in other families
    scaled_embedding: bool = False  # by the square root of the width
    multipliers: bool = False  # its config scales the embedding, the scores, each branch and the logits
    windows: bool = True
    partial_rotary: bool = False
    mlp_width_key: str = "intermediate_size"
    # By layer type, what takes attention's place: its name in a checkpoint, and what reads its settings.
    other_mixers: Mapping[str, tuple[str, Callable[[Any], MixerConfig]]] = field(default_factory=dict, compare=False)
    unused: tuple[str, ...] = ()  # how the names of tensors start that plain decoding does not use
    # What checkpoints call a module, where the decoder calls it something else. Matrices that share a stored name are
    # stored as one, stacked in this order. A name with a dot stands for that part of a path.
    stored_names: Mapping[str, str] = field(default_factory=dict, compare=False)


PHI_NAMES = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}
GEMMA_NAMES = {
    "attention_out_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
GEMMA_4_NAMES = GEMMA_NAMES | {
    "layer_inputs.table": "embed_tokens_per_layer",
    "layer_inputs.projection": "per_layer_model_projection",
    "layer_inputs.norm": "per_layer_projection_norm",
    "per_layer.gate_proj": "per_layer_input_gate",
    "per_layer.down_proj": "per_layer_projection",
}
GRANITE_4_NAMES = {
    "mlp": "shared_mlp",
    "gate_proj": "input_linear",
    "up_proj": "input_linear",
    "down_proj": "output_linear",
}
LFM2_NAMES = {
    "norm": "embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "b_proj": "in_proj",
    "c_proj": "in_proj",
    "x_proj": "in_proj",
    "o_proj": "out_proj",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
}

FAMILIES = {
    "llama": Family(windows=False),
    "mistral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "phi3": Family(partial_rotary=True, stored_names=PHI_NAMES),
    "gemma3_text": Family(
        qk_norm=True, out_norms=True, norm_offset=1.0, scaled_embedding=True, stored_names=GEMMA_NAMES
    ),
    "gemma4_text": Family(
        qk_norm=True,
        out_norms=True,
        scaled_embedding=True,
        value_norm=True,
        unscaled_scores=True,
        scaled_blocks=True,
        settings=("final_logit_softcapping", "num_kv_shared_layers", "hidden_size_per_layer_input", "per_layer_config"),
        stored_names=GEMMA_4_NAMES,
    ),
    "granite": Family(multipliers=True, windows=False),
    "granitemoehybrid": Family(
        multipliers=True, windows=False, mlp_width_key="shared_intermediate_size", stored_names=GRANITE_4_NAMES
    ),
    "smollm3": Family(),
    "ministral3": Family(),
    "lfm2": Family(
        qk_norm=True,
        windows=False,
        norm_eps_key="norm_eps",
        other_mixers={"conv": ("conv", ShortConvConfig.read)},
        stored_names=LFM2_NAMES,
    ),
    "qwen3_5_text": Family(
        qk_norm=True,
        norm_offset=1.0,
        plain_gain="linear_attn.norm.weight",
        gated_attention=True,
        windows=False,
        partial_rotary=True,
        other_mixers={"linear_attention": ("linear_attn", DeltaNetConfig.read)},
        unused=("mtp.",),  # a head that drafts further tokens
    ),
}
