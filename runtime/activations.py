"""Turns static activation quantization on and off in a decoder."""

from collections.abc import Mapping

from runtime.decoder import Decoder
from runtime.layers import HidePadding
from runtime.taps import Encoding, taps


def hide_padding(decoder: Decoder, tokens: int) -> None:
    """Make the model itself rule out the rows beyond the tokenizer's, as the compiled graph must."""
    if tokens < decoder.config.vocab_size:
        decoder.padding = HidePadding(tokens, decoder.config.vocab_size).to(decoder.norm.weight.device)


def set_encodings(decoder: Decoder, encodings: Mapping[str, Encoding]) -> None:
    """Round the named taps. The others pass floats."""
    for name, tap in taps(decoder).items():
        tap.encoding = encodings.get(name)
