"""Turns static activation quantization on and off in a decoder."""

from collections.abc import Mapping

from runtime.decoder import Decoder
from runtime.layers import HidePadding
from runtime.taps import Encoding, taps


def expose_taps(decoder: Decoder, tokens: int) -> None:
    """Make the decoder compute, one by one, the tensors that the compiled graph holds."""
    for block in decoder.blocks:
        block.self_attn.attend.fused = False
    if tokens < decoder.config.vocab_size:
        decoder.padding = HidePadding(tokens, decoder.config.vocab_size).to(decoder.norm.weight.device)


def set_encodings(decoder: Decoder, encodings: Mapping[str, Encoding]) -> None:
    """Round the named taps. The others pass floats."""
    for name, tap in taps(decoder).items():
        tap.encoding = encodings.get(name)
