"""What each `model_type` implies, beyond the numbers in its config."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False  # always, whatever attention_bias says
    qk_norm: bool = False
    out_norms: bool = False  # attention and the MLP are normalised before they join the residual stream
    norm_offset: float = 0.0  # checkpoints store each norm's gain less this
    scaled_embedding: bool = False  # by the square root of the width
    multipliers: bool = False  # its config scales the embedding, the scores, each branch and the logits
    windows: bool = True
    partial_rotary: bool = False
    mlp_width_key: str = "intermediate_size"
    # What checkpoints call a module, where the decoder calls it something else. Matrices that share a stored name are
    # stored as one, stacked in this order.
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
GRANITE_4_NAMES = {
    "mlp": "shared_mlp",
    "gate_proj": "input_linear",
    "up_proj": "input_linear",
    "down_proj": "output_linear",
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
    "granite": Family(multipliers=True, windows=False),
    "granitemoehybrid": Family(
        multipliers=True, windows=False, mlp_width_key="shared_intermediate_size", stored_names=GRANITE_4_NAMES
    ),
    "smollm3": Family(),
}
