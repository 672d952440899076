"""The architecture of a model, as data for the one decoder."""

from dataclasses import dataclass, field, replace
from typing import Any

from runtime.model.attention import AttentionConfig
from runtime.model.block import FIRST_BRANCH, SECOND_BRANCH, THIRD_BRANCH, BlockConfig, BranchConfig
from runtime.model.families import FAMILIES, Family
from runtime.model.layer_inputs import InputGateConfig
from runtime.model.mlp import MlpConfig
from runtime.model.rope import Rope, positive_number
from runtime.model.settings import LARGEST, MULTIPLIERS, multiplier, read_settings, supported, whole_number
from runtime.system.errors import Refusal

ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
FULL, SLIDING = "full_attention", "sliding_attention"
LAYER_TYPES = (FULL, SLIDING)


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
    logit_cap: float | None
    layer_input_width: int  # of each block's own embedding; 0 if there are none
    borrowing_layers: int  # so many of the last have no cache of their own
    # The config.json that this was read from; a quantized checkpoint carries it on.
    source: dict[str, Any] = field(compare=False, repr=False)

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def shares_caches(self) -> bool:
        return self.borrowing_layers > 0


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
    scalar = 1 if family.unscaled_scores else getattr(hf, "query_pre_attn_scalar", head_dim)
    return Multipliers(embedding, attention=scalar**-0.5)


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


def layer_kinds(hf: Any, family: Family) -> list[str]:
    window = getattr(hf, "sliding_window", None)
    kinds = getattr(hf, "layer_types", None) or [SLIDING if window else FULL] * hf.num_hidden_layers
    if not isinstance(kinds, list) or len(kinds) != hf.num_hidden_layers:
        raise Refusal(f"config.json must give layer_types as a list of {hf.num_hidden_layers}, one for each layer.")
    for kind in kinds:
        supported("layer_types", kind, (*LAYER_TYPES, *family.other_mixers))
    if SLIDING in kinds:
        whole_number("config.json", "sliding_window", window, LARGEST["sliding_window"])
    return kinds


def head_size(hf: Any, family: Family, kinds: list[str], kind: str) -> int:
    """Of the layers of one kind. Those of another kind may have their own."""
    layers = [hf]
    if "per_layer_config" in family.settings:
        changed = {key for layer in hf.to_dict().get("per_layer_config", {}).values() for key in layer} - {"head_dim"}
        if changed:
            raise Refusal(f"config.json sets {min(changed)} in per_layer_config, where only head_dim is implemented.")
        layers = [hf.per_layer_config[at] for at, own in enumerate(kinds) if own == kind or kind not in kinds]
    sizes = [getattr(layer, "head_dim", None) or hf.hidden_size // hf.num_attention_heads for layer in layers]
    if kind in kinds and len(set(sizes)) > 1:
        raise Refusal(f"config.json gives its {kind} layers heads of several sizes, which is not implemented.")
    if whole_number("config.json", "head_dim", sizes[0], LARGEST["head_dim"]) % 2:
        raise Refusal(f"config.json gives a head_dim of {sizes[0]}. It must be even, since RoPE turns pairs.")
    return sizes[0]


def read_rope(hf: Any, family: Family, kind: str, head_dim: int) -> Rope:
    if not isinstance(hf.rope_parameters, dict):
        raise Refusal(f"config.json must give rope_parameters as an object, not {hf.rope_parameters!r}.")
    rope = Rope.parse(hf.rope_parameters.get(kind, hf.rope_parameters), head_dim, hf.max_position_embeddings)
    if rope.dims != head_dim and not family.partial_rotary:
        raise Refusal(f"config.json sets partial_rotary_factor, which is not implemented for {hf.model_type}.")
    return rope


def cache_lenders(kinds: list[str], borrowing: int) -> set[int]:
    """Of the layers with a cache, the last of each kind that a later layer has."""
    owners = len(kinds) - borrowing
    last = {kind: index for index, kind in enumerate(kinds[: max(owners, 0)])}
    if borrowing < 0 or owners < 1 or not last.keys() >= set(kinds[owners:]):
        raise Refusal("config.json's num_kv_shared_layers leaves a layer with no cache of its kind to share.")
    return {last[kind] for kind in kinds[owners:]}


def parse_config(source: dict[str, Any]) -> ModelConfig:
    """Read a Hugging Face `config.json`."""
    family = FAMILIES[supported("model_type", source.get("model_type"), FAMILIES)]
    hf = read_settings(source, family)
    kv_heads = hf.num_key_value_heads or hf.num_attention_heads
    if hf.num_attention_heads % kv_heads:
        raise Refusal("config.json: num_attention_heads must be a multiple of num_key_value_heads.")
    kinds = layer_kinds(hf, family)
    rope, local_rope = (read_rope(hf, family, kind, head_size(hf, family, kinds, kind)) for kind in (FULL, SLIDING))
    activation_key = "hidden_activation" if hasattr(type(hf), "hidden_activation") else "hidden_act"
    activation = supported(activation_key, getattr(hf, activation_key, "silu"), ACTIVATIONS)
    attention_bias = getattr(hf, "attention_bias", False) and hasattr(type(hf), "attention_bias")
    multipliers = read_multipliers(hf, family, rope.head_dim)
    cap = getattr(hf, "final_logit_softcapping", None) and multiplier(hf, "final_logit_softcapping")
    borrowing = getattr(hf, "num_kv_shared_layers", None) or 0
    lenders, input_width = cache_lenders(kinds, borrowing), getattr(hf, "hidden_size_per_layer_input", None) or 0
    if input_width:
        whole_number("config.json", "hidden_size_per_layer_input", input_width, LARGEST["hidden_size"])
        supported(activation_key, activation, ("gelu_pytorch_tanh",))
        if hf.vocab_size_per_layer_input != hf.vocab_size:
            raise Refusal("config.json must give a vocab_size_per_layer_input that equals its vocab_size.")

    def block(index: int, rotary: bool) -> BlockConfig:
        kind, borrows = kinds[index], index >= len(kinds) - borrowing
        turning = local_rope if kind == SLIDING else rope
        attention = AttentionConfig(
            n_heads=hf.num_attention_heads,
            n_kv_heads=kv_heads,
            head_dim=turning.head_dim,
            scale=multipliers.attention,
            rope=turning if rotary else Rope.still(turning.head_dim),
            window=hf.sliding_window if kind == SLIDING else None,
            qk_norm=family.qk_norm,
            qkv_bias=family.qkv_bias or attention_bias,
            o_bias=attention_bias,
            gated=family.gated_attention,
            value_norm=family.value_norm,
            lends=index in lenders,
            borrows=borrows,
        )
        first = BranchConfig(FIRST_BRANCH, attention, family.out_norms)
        if kind in family.other_mixers:
            name, read = family.other_mixers[kind]
            first = BranchConfig(replace(FIRST_BRANCH, mixer=name), read(hf))
        width = mlp_width(hf, family) * (2 if borrows and hf.use_double_wide_mlp else 1)
        mlp = MlpConfig(width, activation, getattr(hf, "mlp_bias", False))
        branches = [first, BranchConfig(SECOND_BRANCH, mlp, family.out_norms)]
        if input_width:
            branches.append(BranchConfig(THIRD_BRANCH, InputGateConfig(input_width), has_out_norm=True, has_norm=False))
        return BlockConfig(tuple(branches), local=kind == SLIDING, scaled=family.scaled_blocks)

    return ModelConfig(
        family=family,
        dim=hf.hidden_size,
        blocks=tuple(block(index, rotary) for index, rotary in enumerate(rotary_layers(hf))),
        vocab_size=hf.vocab_size,
        max_positions=min(hf.max_position_embeddings, rope.longest or hf.max_position_embeddings),
        norm_eps=getattr(hf, family.norm_eps_key) / multipliers.residual**2,
        embedding_scale=multipliers.embedding / multipliers.residual,
        attention_scale=multipliers.attention,
        logits_divisor=cap or multipliers.logits_divisor,
        rope=rope,
        local_rope=local_rope,
        window=hf.sliding_window if SLIDING in kinds else None,
        tied=hf.tie_word_embeddings,
        logit_cap=cap or None,
        layer_input_width=input_width,
        borrowing_layers=borrowing,
        source=source,
    )
