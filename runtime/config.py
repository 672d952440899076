"""The architecture of a model, as data for the one decoder."""

from dataclasses import dataclass, field
from typing import Any

from runtime.errors import Refusal
from runtime.rope import Rope

FAMILIES = ("llama",)
ACTIVATIONS = ("silu",)


@dataclass(frozen=True)
class ModelConfig:
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    # The config.json that this was read from; a quantized checkpoint carries it on.
    source: dict[str, Any] = field(compare=False, repr=False)


def parse_config(source: dict[str, Any]) -> ModelConfig:
    """Read a Hugging Face `config.json`. Transformers supplies the defaults of absent keys."""
    from transformers import AutoConfig

    family = source.get("model_type")
    if family not in FAMILIES:
        raise Refusal(f"config.json has model_type {family!r}; supported: {', '.join(FAMILIES)}.")
    try:
        hf = AutoConfig.for_model(**{k: v for k, v in source.items() if k != "quantization_config"})
    except Exception as error:  # its validators raise several unrelated types
        raise Refusal(f"config.json is not valid: {' '.join(str(error).split())}") from error
    if hf.hidden_act not in ACTIVATIONS:
        raise Refusal(f"config.json has hidden_act {hf.hidden_act!r}; supported: {', '.join(ACTIVATIONS)}.")
    if hf.num_attention_heads % hf.num_key_value_heads:
        raise Refusal("config.json: num_attention_heads must be a multiple of num_key_value_heads.")
    return ModelConfig(
        dim=hf.hidden_size,
        hidden_dim=hf.intermediate_size,
        n_layers=hf.num_hidden_layers,
        n_heads=hf.num_attention_heads,
        n_kv_heads=hf.num_key_value_heads,
        head_dim=hf.head_dim,
        vocab_size=hf.vocab_size,
        max_positions=hf.max_position_embeddings,
        norm_eps=hf.rms_norm_eps,
        rope=Rope.parse(hf.rope_parameters, hf.head_dim),
        tied=hf.tie_word_embeddings,
        qkv_bias=hf.attention_bias,
        o_bias=hf.attention_bias,
        mlp_bias=hf.mlp_bias,
        source=source,
    )
