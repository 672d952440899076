"""Gives every activation a static encoding, and picks the width of the cache by measurement."""

import random

import torch

from backends.qnn.encodings import choose_encodings, with_room_for
from eval.metrics import score
from export.calibration.samples import FIRST_TOKENS, Calibration
from export.quantize.observers import READ_TOKENS, find_spikes, observe
from export.recipe.options import Recipe
from runtime.engines.engine import EagerEngine
from runtime.model.activations import clear, hide_padding, set_dynamic, set_encodings, set_spikes
from runtime.model.decoder import Block
from runtime.model.layers import Linear
from runtime.model.model import Model, fork
from runtime.quantized.taps import Tap

CACHE_KL = 0.01  # the most that an 8-bit cache may cost
CACHE_SAMPLES = 2
SPIKE_SAMPLES, SPIKE_TOKENS = 8, 64


def quantize_activations(model: Model, calibration: Calibration | None, recipe: Recipe) -> None:
    """Round as the recipe's target does. Only static ranges take a calibration."""
    clear(model.decoder)
    if target := recipe.target:
        hide_padding(model.decoder, len(model.tokenizer))
        set_dynamic(model.decoder, target.dynamic)
        if not target.dynamic:
            assert calibration
            fix_ranges(model, calibration, recipe)
            fit_biases(model)


def fix_ranges(model: Model, calibration: Calibration, recipe: Recipe) -> None:
    decoder, tokenizer = model.decoder, model.tokenizer
    # The first token is an attention sink, with by far the largest values, and any token may come first.
    rng = random.Random(recipe.seed)
    starts = [[*tokenizer.prefix, rng.randrange(len(tokenizer))] for _ in range(FIRST_TOKENS)]
    set_spikes(decoder, find_spikes(decoder, calibration.samples[:SPIKE_SAMPLES, :SPIKE_TOKENS]))
    ranges = observe(decoder, calibration.long_sequences(min(decoder.context, READ_TOKENS)), torch.tensor(starts))
    set_encodings(decoder, choose_encodings(decoder, ranges, recipe.kv_bits or 8))
    if recipe.kv_bits is None and recipe.soc.has_wide_matmul:
        wide, encodings = fork(decoder), choose_encodings(decoder, ranges, 16)
        set_encodings(wide, encodings)
        cost = score(EagerEngine(decoder), calibration.held_out[:CACHE_SAMPLES].tolist(), EagerEngine(wide)).kl
        if cost is not None and cost > CACHE_KL:
            set_encodings(decoder, encodings)


def input_taps(block: Block) -> dict[Linear, Tap]:
    """The tap that each linear layer reads."""
    attention, mlp = block.self_attn, block.mlp
    return {
        **dict.fromkeys([attention.q_proj, attention.k_proj, attention.v_proj], block.input_layernorm.out),
        attention.o_proj: attention.attend.out,
        **dict.fromkeys([mlp.gate_proj, mlp.up_proj], block.post_attention_layernorm.out),
        mlp.down_proj: mlp.gated,
    }


def fit_biases(model: Model) -> None:
    """Widen the step of each row whose bias the HTP could not hold. Call it once the ranges are set or restored.

    It does nothing without static ranges, and nothing the second time.
    """
    for block in model.decoder.blocks:
        for layer, tap in input_taps(block).items():
            if layer.quantized and layer.bias is not None and tap.encoding:
                layer.quantize(with_room_for(layer.bias, layer.quantized, tap.encoding))


def cache_bits(model: Model) -> int | None:
    encoding = next(model.decoder.blocks).self_attn.key.encoding
    return encoding.bits if encoding else None
