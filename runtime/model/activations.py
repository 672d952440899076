"""Turns activation quantization on and off in a decoder."""

from collections.abc import Mapping, Sequence

from torch import nn

from runtime.model.decoder import Decoder
from runtime.model.layers import HidePadding, Linear
from runtime.model.mixer import Mixer
from runtime.model.mlp import Mlp, Spikes
from runtime.quantized.taps import Encoding, Role, taps


def hide_padding(decoder: Decoder, tokens: int) -> None:
    """Make the model itself rule out the rows beyond the tokenizer's, as the compiled graph must."""
    if tokens < decoder.config.vocab_size:
        decoder.padding = HidePadding(tokens, decoder.config.vocab_size).to(decoder.device)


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


def are_rounded(decoder: Decoder) -> bool:
    return decoder.norm.out.encoding is not None or getattr(decoder.lm_head, "dynamic", False)  # a packed head is not


def cache_bits(decoder: Decoder) -> int | None:
    """None if the cache holds floats."""
    caches = (tap.encoding for tap in taps(decoder).values() if tap.role is Role.CACHE)
    return next((encoding.bits for encoding in caches if encoding), None)


def clear(decoder: Decoder) -> None:
    """Go back to float activations."""
    set_spikes(decoder, [() for _ in decoder.mixers(Mlp)])
    set_encodings(decoder, {})
    set_dynamic(decoder, False)
    decoder.padding = nn.Identity()


def set_encodings(decoder: Decoder, encodings: Mapping[str, Encoding]) -> None:
    """Round the named taps. The others pass floats."""
    for name, tap in taps(decoder).items():
        tap.encoding = encodings.get(name)
