"""Turns activation quantization on and off in a decoder."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import nn

from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.layers import HidePadding, Linear, Offset
from runtime.model.mixer import Mixer
from runtime.model.mlp import Mlp, Spikes
from runtime.model.sinks import SinkPlan
from runtime.model.sums import floor_sums
from runtime.quantized.taps import Encoding, Role, taps


def hide_padding(decoder: Decoder, tokens: int) -> None:
    """Make the model itself rule out the rows beyond the tokenizer's, as the compiled graph must."""
    if tokens < decoder.config.vocab_size:
        decoder.padding = HidePadding(tokens, decoder.config.vocab_size).to(decoder.device)


def set_sink_plans(decoder: Decoder, plans: Mapping[str, SinkPlan]) -> None:
    """`plans` is by the path of a branch's mixer. The other branches run plainly. The float logits stay as they are."""
    for layer, block in enumerate(decoder.blocks):
        for index, branch in enumerate(block.branches):
            block.plan_sinks(index, plans.get(f"layers.{layer}.{branch.name}", SinkPlan()))


def sink_plans(decoder: Decoder) -> dict[str, SinkPlan]:
    branches = {f"layers.{layer}.{x.name}": x for layer, block in enumerate(decoder.blocks) for x in block.branches}
    return {path: branch.sinks.plan for path, branch in branches.items() if branch.sinks}


def attentions(decoder: Decoder) -> dict[str, Attention]:
    """Those with keys of their own."""
    owners = set(decoder.cache_owners)
    return {path: cast(Attention, module) for path, module in decoder.named_modules() if module in owners}


def set_key_offsets(decoder: Decoder, offsets: Mapping[str, Sequence[float]]) -> None:
    """By an attention's path, what is added to each of its keys. That moves all of a query's scores alike."""
    for path, attention in attentions(decoder).items():
        attention.key_offset = None
        if path in offsets:
            by_head = torch.tensor(offsets[path]).view(1, attention.config.n_kv_heads, 1, -1)
            attention.key_offset = Offset(by_head).to(decoder.device)


def key_offsets(decoder: Decoder) -> dict[str, list[float]]:
    offsets = {path: attention.key_offset for path, attention in attentions(decoder).items()}
    return {path: offset.amounts.flatten().tolist() for path, offset in offsets.items() if offset}


def spike_sites(decoder: Decoder) -> list[Mixer]:
    """The mixers whose largest channels can take a side path."""
    return list(decoder.mixers(Mlp))


def set_spikes(decoder: Decoder, channels: Sequence[Sequence[int]]) -> None:
    """Give these channels of each MLP a scale of their own. The float logits stay as they are."""
    for mlp, chosen in zip(decoder.mixers(Mlp), channels, strict=True):
        mlp.spikes = Spikes(chosen, mlp.config.hidden_dim).to(decoder.device) if chosen else None


def spikes(decoder: Decoder) -> list[list[int]]:
    return [mlp.spikes.channels.tolist() if mlp.spikes else [] for mlp in decoder.mixers(Mlp)]


def set_dynamic(decoder: Decoder, dynamic: bool) -> None:
    for layer in decoder.modules():
        if isinstance(layer, Linear):
            layer.dynamic = dynamic


def set_float16_cache(decoder: Decoder, float16: bool) -> None:
    for tap in taps(decoder).values():
        tap.float16 = float16 and tap.role is Role.CACHE


def has_float16_cache(decoder: Decoder) -> bool:
    return any(tap.float16 for tap in taps(decoder).values())


def are_rounded(decoder: Decoder) -> bool:
    return decoder.norm.out.encoding is not None or getattr(decoder.lm_head, "dynamic", False)  # a packed head is not


def cache_bits(decoder: Decoder) -> int | None:
    """None if the cache holds floats."""
    caches = (tap.encoding for tap in taps(decoder).values() if tap.role is Role.CACHE)
    return next((encoding.bits for encoding in caches if encoding), None)


def clear(decoder: Decoder) -> None:
    """Go back to float activations."""
    set_sink_plans(decoder, {})
    set_key_offsets(decoder, {})
    set_spikes(decoder, [() for _ in decoder.mixers(Mlp)])
    set_encodings(decoder, {})
    set_dynamic(decoder, False)
    set_float16_cache(decoder, False)
    decoder.padding = nn.Identity()


def set_encodings(decoder: Decoder, encodings: Mapping[str, Encoding], floors_sums: bool = False) -> None:
    """Round the named taps. The others pass floats. For `floors_sums`, see `runtime.model.sums`."""
    for name, tap in taps(decoder).items():
        tap.encoding, tap.sum_step = encodings.get(name), None
    if floors_sums:
        floor_sums(decoder)


def floors_sums(decoder: Decoder) -> bool:
    return decoder.lm_head.out.sum_step is not None
