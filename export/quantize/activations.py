"""Gives every activation a static encoding, and picks the width of the cache by measurement."""

import random

import torch

from backends.target import StaticActivations, Target
from eval.metrics import score
from export.calibration.samples import FIRST_TOKENS, Calibration
from export.quantize.observers import READ_TOKENS, find_spikes, observe
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.activations import clear, hide_padding, set_dynamic, set_encodings, set_spikes
from runtime.model.block import Block
from runtime.model.layers import Linear
from runtime.model.model import Model, fork
from runtime.quantized.taps import Tap
from runtime.system.marks import collective

CACHE_KL = 0.01  # the most that a narrower cache may cost
CACHE_SAMPLES = 2
SPIKE_SAMPLES, SPIKE_TOKENS = 8, 64


@collective
def quantize_activations(model: Model, calibration: Calibration | None, target: Target, seed: int = 0) -> None:
    """Round as the target does. Only static ranges take a calibration."""
    clear(model.decoder)
    hide_padding(model.decoder, len(model.tokenizer))
    set_dynamic(model.decoder, target.rounds_per_token)
    if target.static:
        assert calibration
        fix_ranges(model, calibration, target.static, seed)
        fit_biases(model, target)


@collective
def fix_ranges(model: Model, calibration: Calibration, static: StaticActivations, seed: int) -> None:
    decoder, tokenizer = model.decoder, model.tokenizer
    # The first token is an attention sink, with by far the largest values, and any token may come first.
    rng = random.Random(seed)
    starts = [[*tokenizer.prefix, rng.randrange(len(tokenizer))] for _ in range(FIRST_TOKENS)]
    set_spikes(decoder, find_spikes(decoder, calibration.samples[:SPIKE_SAMPLES, :SPIKE_TOKENS]))
    ranges = observe(decoder, calibration.long_sequences(min(decoder.context, READ_TOKENS)), torch.tensor(starts))
    narrowest, *wider = static.cache_widths
    set_encodings(decoder, static.encodings(decoder, ranges, narrowest))
    for bits in wider:
        wide, encodings = fork(decoder), static.encodings(decoder, ranges, bits)
        set_encodings(wide, encodings)
        cost = score(EagerEngine(decoder), calibration.held_out[:CACHE_SAMPLES].tolist(), EagerEngine(wide)).kl
        if cost is not None and cost > CACHE_KL:
            set_encodings(decoder, encodings)


def input_taps(block: Block) -> dict[Linear, Tap]:
    """The tap that each linear layer reads."""
    found: dict[Linear, Tap] = {}
    for branch in block.branches:
        found |= dict.fromkeys(branch.mixer.readers, branch.norm.out)
        found[branch.mixer.writer] = branch.mixer.mixed_tap
    return found


def fit_biases(model: Model, target: Target) -> None:
    """Widen the step of each row whose bias the target could not hold. Call it once the ranges are set or restored.

    It does nothing without static ranges, and nothing the second time.
    """
    for block in model.decoder.blocks:
        for layer, tap in input_taps(block).items():
            if target.static and layer.quantized and layer.bias is not None and tap.encoding:
                layer.quantize(target.static.with_room_for(layer.bias, layer.quantized, tap.encoding))
