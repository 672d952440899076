from dataclasses import replace

import pytest
import torch

import tiny
from eval.metrics import score
from export import activations, distill, gradients
from export.calibration import gather
from export.pipeline import export
from export.recipe import Recipe
from export.selftext import write_samples
from runtime.activations import clear
from runtime.checkpoint.load import load_model
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed
from runtime.layers import quantized_weights
from runtime.model import fork
from runtime.taps import Role, taps
from runtime.weights import Grid


def kl(checkpoint, **options):
    return tiny.kl_from(checkpoint, tiny.quantized(checkpoint, **{"calibration_samples": 64} | options))


@pytest.fixture(scope="module")
def bare(checkpoint):
    return kl(checkpoint, quantization_mode="16a4w-rtn", effort="none")


@pytest.mark.parametrize(
    "options",
    [
        {"quantization_mode": "16a4w-hqq", "effort": "none"},
        {"quantization_mode": "16a4w-gptq", "effort": "none", "act_order": False, "damping": 0.01, "block_size": 128},
        {"quantization_mode": "16a4w-gptq", "effort": "none", "group_size": 16, "static_groups": False},
        {"quantization_mode": "16a4w-autoround", "effort": "none", "iterations": 60},
        {"quantization_mode": "16a4w-autoround", "iterations": 20, "group_size": 32, "quantized_inputs": False},
        {"quantization_mode": "int4-autoround", "effort": "none", "iterations": 60, "asymmetric": True},
        {"effort": "quick"},
        {"effort": "standard"},
        {"effort": "max"},
    ],
    ids=str,
)
def test_solvers_and_efforts_beat_rounding_to_nearest(checkpoint, bare, options):
    assert kl(checkpoint, **options) < bare


def test_eight_bits_are_nearly_lossless(checkpoint):
    assert kl(checkpoint, quantization_mode="16a8w") < 0.003


def test_the_same_seed_gives_the_same_weights(checkpoint):
    first, again, other = (
        quantized_weights(tiny.quantized(checkpoint, effort="standard", seed=seed).decoder) for seed in (1, 1, 2)
    )
    assert all(torch.equal(again[name].dequantize(), weight.dequantize()) for name, weight in first.items())
    assert not torch.equal(first["layers.0.mlp.up_proj"].codes, other["layers.0.mlp.up_proj"].codes)


def test_distillation_that_does_harm_is_discarded(checkpoint, monkeypatch):
    monkeypatch.setattr(distill, "CODE_RATE", 5.0)
    stages = tiny.quantized(checkpoint, effort="max").history["stages"]
    assert stages["distillation (no better, so discarded)"] == stages["transforms and compensated rounding"]


def test_pins_and_bit_options_choose_the_grids(checkpoint):
    model = tiny.quantized(checkpoint, pin=("mlp.*=4g32", "model.layers.1.mlp.up_proj=8"), head_bits=4)
    grids = {name: weight.grid for name, weight in quantized_weights(model.decoder).items()}
    assert grids["layers.0.mlp.up_proj"] == Grid(4, 32, lpbq=True) and grids["layers.1.mlp.up_proj"] == Grid(8)
    assert grids["layers.1.self_attn.q_proj"] == grids["lm_head"] == Grid(4) and grids["embed_tokens"] == Grid(8)


def test_a_kl_target_is_met_with_only_some_layers_promoted(checkpoint):
    exact = load_model(checkpoint, 64)
    fresh = write_samples(exact, 16, 64, seed=7).tolist()  # text like that which it measures on, but unseen

    def measured(model):
        return score(EagerEngine(model.decoder), fresh, EagerEngine(exact.decoder), tiny.TOKENS).kl

    target = measured(tiny.quantized(checkpoint, calibration_samples=64, effort="standard")) / 3
    model = tiny.quantized(checkpoint, calibration_samples=64, target_kl=target, pin=("layers.0.*.q_proj=4",))
    assert measured(model) < 1.25 * target
    assert 0 < model.history["grids"]["8-bit per-channel"] < 13
    assert model.decoder.layers[0].self_attn.q_proj.quantized.grid == Grid(4)


def test_layers_too_wide_for_a_full_hessian_are_still_solved_and_ranked(checkpoint, bare, monkeypatch):
    monkeypatch.setattr(gradients, "WIDEST", 64)
    assert kl(checkpoint, quantization_mode="int4", target_size=0.1) < bare / 2


def test_a_size_target_counts_the_compiled_graphs(bundle, checkpoint, tmp_path):
    smallest = bundle[1]["files"]["model.pte"]["bytes"]
    recipe = replace(Recipe(**bundle[1]["recipe"]), output_dir=tmp_path, verify=False, calibration_samples=16)
    _, manifest = export(replace(recipe, target_size=(smallest + 30_000) / 1e6))
    assert smallest < manifest["files"]["model.pte"]["bytes"] <= smallest + 30_000


def test_a_kl_target_out_of_reach_fails(checkpoint):
    with pytest.raises(CheckFailed, match="out of reach"):
        tiny.quantized(checkpoint, target_kl=1e-4)


def test_a_size_target_is_filled_and_not_passed(checkpoint):
    def size(**options):
        model = tiny.quantized(checkpoint, quantization_mode="int4", **options)
        return sum(weight.size for weight in quantized_weights(model.decoder).values())

    smallest = size()
    assert smallest + 15_000 < size(target_size=(smallest + 20_000) / 1e6) <= smallest + 20_000


def test_the_cache_is_widened_only_when_eight_bits_cost_too_much(tmp_path):
    model, recipe = tiny.quantized(tiny.write_checkpoint(tmp_path, attention_bias=True)), Recipe()
    assert activations.cache_bits(model) == 8
    attention = model.decoder.layers[0].self_attn
    attention.v_proj.bias[0] += 150  # an outlier channel, which the output projection takes away again
    attention.o_proj.bias -= 150 * attention.o_proj.matrix()[:, [0, 32]].sum(1)
    activations.quantize_activations(model, gather(model, recipe, [], 0), recipe)
    assert activations.cache_bits(model) == 16


def test_ranges_hold_to_the_last_position_on_other_text(checkpoint):
    decoder = tiny.quantized(checkpoint, context=256, calibration_seq_length=16).decoder
    unrounded, seen = fork(decoder), {}
    clear(unrounded)
    for name, tap in taps(unrounded).items():
        if tap.role in (Role.ACTIVATION, Role.SCORES, Role.CONSTANT, Role.LOGITS):
            tap.register_forward_hook(lambda _tap, _inputs, x, name=name: seen.update({name: x}))
    unrounded(tiny.random_tokens(2, 256, seed=5))
    assert len(seen) > 40
    for name, x in seen.items():
        encoding = decoder.get_submodule(name).encoding
        assert encoding.low - encoding.scale <= x.min() and x.max() <= encoding.high + encoding.scale, name
