"""The decoder's tensors, with the names and in the order of rows that llama.cpp expects. Codes are only moved."""

from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from backends.gguf.architectures import Architecture, architecture_of, cannot
from backends.gguf.backend import GROUP
from runtime.checkpoint.layout import Weights, join
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.delta_net import DeltaNet, DeltaNetConfig
from runtime.model.layers import quantized_weights
from runtime.quantized.weights import QuantizedWeight

type Value = Tensor | QuantizedWeight

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
STILL = 1e30  # the divisor of the rate of a pair that does not turn

# By a module's path, within its block if it has one. Matrices that share a name are stacked in the decoder's order.
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layer_inputs.table": "per_layer_token_embd",
    "layer_inputs.projection": "per_layer_model_proj",
    "layer_inputs.norm": "per_layer_proj_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "attention_out_norm": "post_attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp_out_norm": "post_ffw_norm",
    "per_layer.gate_proj": "inp_gate",
    "per_layer.down_proj": "proj",
    "post_per_layer_input_norm": "post_norm",
    "conv.b_proj": "shortconv.in_proj",
    "conv.c_proj": "shortconv.in_proj",
    "conv.x_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.o_proj": "shortconv.out_proj",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
# Parameters that are neither a module's weight nor its bias.
LOOSE_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}


def gguf_name(name: str, architecture: Architecture) -> str:
    prefix = ""
    if name.startswith("layers."):
        _, index, name = name.split(".", 2)
        prefix = f"blk.{index}."
    if name in LOOSE_NAMES:
        return prefix + LOOSE_NAMES[name]
    module, _, kind = name.rpartition(".")
    return f"{prefix}{architecture.names.get(module) or NAMES[module]}.{kind}"


def take_rows(value: Value, rows: Tensor | slice) -> Value:
    return value[rows] if isinstance(value, Tensor) else value.rows(rows)


def take_columns(value: Value, columns: Tensor) -> Value:
    """`columns` must keep each group together."""
    if isinstance(value, Tensor):
        return value[:, columns]
    return replace(value, codes=value.codes[:, columns], scales=value.scales[:, columns[::GROUP] // GROUP])


def pair_up(state: Weights, path: str, attention: Attention) -> None:
    """Put each query's and key's channel i beside channel i + D/2, its partner in RoPE."""
    config = attention.config
    for layer, heads in (("q_proj", config.n_heads), ("k_proj", config.n_kv_heads)):
        rows = torch.arange(heads * config.head_dim).view(heads, 2, -1).mT.flatten()
        for name in {f"{path}.{layer}.weight", f"{path}.{layer}.bias"} & state.keys():
            state[name] = take_rows(state[name], rows)


def deal_heads(state: Weights, path: str, config: DeltaNetConfig) -> None:
    """We keep together the value heads that share a key head. llama.cpp takes one for each key head in turn."""
    if config.n_key_heads in (1, config.n_heads):
        return
    if config.value_dim % GROUP:
        raise cannot(f"its linear_value_head_dim is not a multiple of {GROUP}")
    heads = torch.arange(config.n_heads).view(config.n_key_heads, -1).T.flatten()
    values = (heads[:, None] * config.value_dim + torch.arange(config.value_dim)).flatten()
    before = 2 * config.n_key_heads * config.key_dim  # the queries and the keys
    channels = torch.cat([torch.arange(before), before + values])
    orders = dict.fromkeys(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), heads)
    orders |= {"in_proj_z.weight": values, "in_proj_qkv.weight": channels, "conv1d.weight": channels}
    for name, rows in orders.items():
        state[f"{path}.{name}"] = take_rows(state[f"{path}.{name}"], rows)
    state[f"{path}.out_proj.weight"] = take_columns(state[f"{path}.out_proj.weight"], values)


def float_tensors(decoder: Decoder, architecture: Architecture) -> dict[str, Tensor]:
    """With the factors taken out that llama.cpp applies by itself."""
    config, floats = decoder.config, {}
    for name, parameter in decoder.named_parameters(remove_duplicate=False):
        tensor = parameter.detach().cpu()
        if name == "norm.weight" and config.logit_cap:
            tensor = tensor * config.logit_cap
        elif name.endswith("q_norm.weight") and architecture.score_scale:
            tensor = tensor * (config.attention_scale / architecture.score_scale(decoder))
        elif name.endswith("A_log"):
            tensor = -tensor.exp()
        floats[name] = tensor
    return floats


def rope_divisors(decoder: Decoder, architecture: Architecture) -> Weights:
    rope = decoder.config.rope
    if rope.kind == "default" and not architecture.windows:  # the one with windows cannot do without them
        return {}
    plain = replace(rope, kind="default").frequencies(decoder.context)
    divisors = (plain / rope.frequencies(decoder.context)).clamp_max(STILL)
    return {f"{name}.weight": divisors for name in architecture.rope_tensors}


def same(first: Value, second: Value) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second)
    pairs = (first.codes, second.codes), (first.scales, second.scales)
    return first.grid == second.grid and all(torch.equal(*pair) for pair in pairs)


def arrange(decoder: Decoder, tokens: int) -> Weights:
    """By GGUF's names. Rows beyond the tokenizer's `tokens` are left out, since llama.cpp would sample from them."""
    architecture = architecture_of(decoder.config)
    state: Weights = {**float_tensors(decoder, architecture)}
    state |= {f"{name}.weight": weight for name, weight in quantized_weights(decoder).items()}
    for name in {"embed_tokens.weight", "lm_head.weight", "layer_inputs.table.weight"} & state.keys():
        state[name] = take_rows(state[name], slice(tokens))
    for path, module in decoder.named_modules():
        if isinstance(module, Attention) and architecture.adjacent_pairs:
            pair_up(state, path, module)
        elif isinstance(module, DeltaNet):
            deal_heads(state, path, module.config)
    parts = defaultdict[str, list[Value]](list)
    for name, value in state.items():
        parts[gguf_name(name, architecture)].append(value)
    stacked = {name: join(values) if len(values) > 1 else values[0] for name, values in parts.items()}
    return stacked | rope_divisors(decoder, architecture)
