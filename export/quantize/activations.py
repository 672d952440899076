"""Gives every activation a static encoding, and picks the width of the cache by measurement."""

import random

import torch
from torch import Tensor

from backends.target import StaticActivations, Target
from eval.metrics import score
from export.calibration.samples import FIRST_TOKENS, Calibration
from export.quantize.observers import READ_TOKENS, finding_spikes, observe
from export.quantize.sinks import limit_sinks
from export.transforms.keys import key_spans
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model import activations
from runtime.model.decoder import Decoder
from runtime.model.model import Model, fork
from runtime.model.sums import floor_sums, input_taps
from runtime.system import collectives
from runtime.system.marks import collective

CACHE_KL = 0.01  # the most that a narrower cache may cost
CACHE_SAMPLES = 2


@collective
def quantize_activations(model: Model, calibration: Calibration | None, target: Target, seed: int = 0) -> None:
    """Round as the target does. Only static ranges take a calibration."""
    activations.clear(model.decoder)
    activations.hide_padding(model.decoder, len(model.tokenizer))
    activations.set_dynamic(model.decoder, target.rounds_per_token)
    activations.set_float16_cache(model.decoder, target.float16_cache)
    if target.static:
        assert calibration
        narrow_ranges(model.decoder, calibration.survey)
        fix_ranges(model, calibration, target.static, seed)
        widen_steps(model, target)


@collective
def narrow_ranges(decoder: Decoder, samples: Tensor) -> None:
    """Deal with large tokens, then large channels, then keys that lie off centre. The logits stay as they are."""
    limit_sinks(decoder, samples)
    with finding_spikes(decoder) as spikes:
        spans = key_spans(decoder, samples)
    activations.set_spikes(decoder, collectives.broadcast(spikes))
    found = {path: spans[attention].offsets() for path, attention in activations.attentions(decoder).items()}
    activations.set_key_offsets(decoder, collectives.broadcast({path: x for path, x in found.items() if x}))


@collective
def fix_ranges(model: Model, calibration: Calibration, static: StaticActivations, seed: int) -> None:
    decoder, tokenizer = model.decoder, model.tokenizer
    # The first token is an attention sink, with by far the largest values, and any token may come first.
    rng = random.Random(seed)
    starts = [[*tokenizer.prefix, rng.randrange(len(tokenizer))] for _ in range(FIRST_TOKENS)]
    ranges = observe(decoder, calibration.long_sequences(min(decoder.context, READ_TOKENS)), torch.tensor(starts))
    narrowest, *wider = static.cache_widths
    activations.set_encodings(decoder, static.encodings(decoder, ranges, narrowest), static.floors_sums)
    for bits in wider:
        wide, encodings = fork(decoder), static.encodings(decoder, ranges, bits)
        activations.set_encodings(wide, encodings, static.floors_sums)
        cost = score(EagerEngine(decoder), calibration.held_out[:CACHE_SAMPLES].tolist(), EagerEngine(wide)).kl
        if cost is not None and cost > CACHE_KL:
            activations.set_encodings(decoder, encodings, static.floors_sums)


def widen_steps(model: Model, target: Target) -> None:
    """Widen the step of each row that is too fine for the target's sums. Call it once the ranges are set or restored.

    It does nothing without static ranges, and nothing the second time.
    """
    for layer, tap in input_taps(model.decoder).items():
        if target.static and layer.quantized and tap.encoding and layer.out.encoding:
            layer.quantize(target.static.with_room_for(layer.quantized, layer.bias, tap.encoding, layer.out.encoding))
    if activations.floors_sums(model.decoder):
        floor_sums(model.decoder)
