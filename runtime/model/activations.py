"""Turns activation quantization on and off in a decoder."""

from collections.abc import Mapping, Sequence

from torch import nn

from runtime.model.decoder import Decoder, Spikes
from runtime.model.layers import HidePadding, Linear
from runtime.quantized.taps import Encoding, taps


def hide_padding(decoder: Decoder, tokens: int) -> None:
    """Make the model itself rule out the rows beyond the tokenizer's, as the compiled graph must."""
    if tokens < decoder.config.vocab_size:
        decoder.padding = HidePadding(tokens, decoder.config.vocab_size).to(decoder.device)


def set_spikes(decoder: Decoder, channels: Sequence[Sequence[int]]) -> None:
    """Give these MLP channels of each block a scale of their own. The float logits stay as they are."""
    for block, chosen in zip(decoder.blocks, channels, strict=True):
        block.mlp.spikes = Spikes(chosen, decoder.config.hidden_dim).to(decoder.device) if chosen else None


def spikes(decoder: Decoder) -> list[list[int]]:
    return [block.mlp.spikes.channels.tolist() if block.mlp.spikes else [] for block in decoder.blocks]


def set_dynamic(decoder: Decoder, dynamic: bool) -> None:
    for layer in decoder.modules():
        if isinstance(layer, Linear):
            layer.dynamic = dynamic


def are_rounded(decoder: Decoder) -> bool:
    return decoder.norm.out.encoding is not None or getattr(decoder.lm_head, "dynamic", False)  # a packed head is not


def clear(decoder: Decoder) -> None:
    """Go back to float activations."""
    set_spikes(decoder, [()] * decoder.config.n_layers)
    set_encodings(decoder, {})
    set_dynamic(decoder, False)
    decoder.padding = nn.Identity()


def set_encodings(decoder: Decoder, encodings: Mapping[str, Encoding]) -> None:
    """Round the named taps. The others pass floats."""
    for name, tap in taps(decoder).items():
        tap.encoding = encodings.get(name)
