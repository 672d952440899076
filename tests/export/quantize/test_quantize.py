"""Each solver, option, effort and stage, through the whole quantizer, against the same recipe without it."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import tiny
from eval.metrics import divergence, score
from export import api, llama
from export.calibration.samples import built_in_samples
from export.quantize import observers
from export.recipe.modes import EFFORTS
from export.solvers import hqq, rtn
from export.solvers.trainable import Relaxed
from export.weights import distillation, fisher, layer_fit, layerwise, mixed_precision
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.activations import clear
from runtime.model.layers import frozen, quantized_weights, weighted
from runtime.model.model import fork
from runtime.quantized.bands import bands
from runtime.quantized.taps import Role, taps
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system.errors import CheckFailed

CONTEXT = 32


class Trial:
    """Quantizes one float model, and measures the results on text that it wrote and that no solver has seen."""

    def __init__(self, folder, context=CONTEXT):
        self.folder, self.model = folder, api.load(folder, context)
        self.text = built_in_samples(self.model, 2048 // context, context, seed=99)
        self.expected = self.model.decoder(self.text).flatten(0, 1)

    def quantized(self, mode="int4-rtn", **options):
        """With nothing but what the options add: by default, weights are rounded to nearest and activations are not."""
        recipe = api.Recipe(quantization_mode=mode, **{"effort": "none", "calibration_samples": 64} | options)
        return api.quantize(self.model, recipe).decoder

    def kl_of(self, decoder):
        return divergence(self.expected, decoder(self.text).flatten(0, 1)).mean().item()

    def kl(self, mode="int4-rtn", **options):
        return self.kl_of(self.quantized(mode, **options))


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    with torch.no_grad():
        return Trial(tiny.write_correlated(tmp_path_factory.mktemp("correlated")))


@pytest.fixture(scope="module")
def kl(trial):
    """Remembers its results, so a test that patches the quantizer calls `trial.kl` for the patched side."""
    return cache(trial.kl)


@pytest.mark.parametrize(("name", "solver"), [("hqq", hqq), ("rtn", rtn)])
def test_with_no_effort_a_solver_that_needs_no_data_gives_its_own_codes(trial, name, solver):
    expected = solver.solve(trial.model.decoder.layers[1].mlp.down_proj.weight, Grid(4))
    assert torch.equal(trial.quantized(f"int4-{name}").layers[1].mlp.down_proj.quantized.codes, expected.codes)


def test_gptq_searches_its_steps(trial):
    covering = rtn.solve(trial.model.decoder.layers[0].mlp.down_proj.weight, Grid(4)).scales
    assert (trial.quantized("int4-gptq").layers[0].mlp.down_proj.quantized.scales / covering).mean() < 0.95


def test_gptq_beats_the_same_steps_without_compensation(kl):
    assert kl("int4-gptq") < 0.4 * kl("int4-hqq")


def test_act_order_helps(kl):
    assert kl("int4-gptq") < 0.9 * kl("int4-gptq", act_order=False)


def test_damping_helps_on_few_tokens_and_too_much_undoes_the_compensation(kl):
    few = {"calibration_samples": 1}
    assert kl("int4-gptq", damping=0.2, **few) < 0.85 * kl("int4-gptq", damping=0, **few)
    assert kl("int4-gptq") < 0.5 * kl("int4-gptq", damping=10)


def test_without_static_groups_the_scales_follow_the_compensated_weights(trial):
    """Little damping lets compensation push weights far from where they were."""
    options = {"effort": "quick", "group_size": 4, "damping": 0, "act_order": False}
    decoders = [trial.quantized(static_groups=keep, **options) for keep in (True, False)]
    static, refitted = (decoder.layers[0].mlp.up_proj for decoder in decoders)
    assert (refitted.quantized.scales / static.quantized.scales - 1).abs().mean() > 0.02
    assert trial.kl_of(decoders[1]) < 0.4 * trial.kl(group_size=4)  # the second rounding compensates too


def test_the_block_size_reaches_the_rounding_and_does_not_change_the_quality(trial, kl, monkeypatch):
    expected, sizes, compensate = kl("int4-gptq"), set(), layer_fit.compensate
    monkeypatch.setattr(layer_fit, "compensate", lambda *given: sizes.add(given[-1]) or compensate(*given))
    assert trial.kl("int4-gptq", block_size=24) == pytest.approx(expected, rel=0.2) and sizes == {24}


@pytest.mark.parametrize(
    ("scheme", "grid"),
    [("int4", {}), ("int4", {"asymmetric": True}), ("16a4w", {"group_size": 16, "kv_bits": 16})],
    ids=["per-channel", "zero points", "LPBQ blocks"],
)
def test_autoround_beats_the_rounding_that_it_starts_from(kl, scheme, grid):
    assert kl(f"{scheme}-autoround", iterations=40, **grid) < 0.7 * kl(f"{scheme}-rtn", **grid)


def test_autoround_gains_from_more_iterations(kl):
    assert kl("int4-autoround", iterations=40) < 0.5 * kl("int4-autoround", iterations=8)


def test_each_of_autorounds_rates_helps_alone_and_without_both_nothing_moves(kl):
    assert kl("int4-autoround", iterations=20, scale_lr=0) < 0.6 * kl()
    assert kl("int4-autoround", iterations=30, rounding_lr=0, group_size=8) < 0.92 * kl(group_size=8)
    assert kl("int4-autoround", iterations=2, rounding_lr=0, scale_lr=0) == pytest.approx(kl(), rel=0.01)


def test_autoround_on_quantized_inputs_makes_up_for_earlier_errors(kl):
    options = {"iterations": 40, "embedding_bits": 4, "group_size": 16}
    assert kl("int4-autoround", **options) < 0.9 * kl("int4-autoround", quantized_inputs=False, **options)


def test_quick_effort_compensates_whatever_the_solver(kl):
    assert kl(effort="quick") < 0.25 * kl()


def test_standard_effort_gains_from_loss_gradients_and_row_compensation(kl):
    assert kl(effort="standard") < 0.8 * kl(effort="quick")


def test_max_effort_gains_from_more_text(trial, monkeypatch):
    monkeypatch.setitem(EFFORTS, "max", replace(EFFORTS["max"], distill=False))
    short = Trial(trial.folder, context=8)  # so that text is scarce
    assert short.kl(effort="max", calibration_samples=None) < 0.92 * short.kl(
        effort="standard", calibration_samples=None
    )


def test_the_ridge_fit_cancels_earlier_errors_in_each_kind_of_layer(trial, monkeypatch):
    """The embedding is the only coarse table here, so nothing but the fit can lessen the error."""
    refitted, stream_share = layer_fit.refitted, layer_fit.STREAM_SHARE

    def kl_fitting(kind):
        def refit(matrix, fit):
            is_head = len(matrix) <= 32  # which is solved in bands
            return refitted(matrix, fit) if kind == ("head" if is_head else "readers") else matrix

        for module in (layer_fit, layerwise):
            monkeypatch.setattr(module, "refitted", refit)
        monkeypatch.setattr(layer_fit, "STREAM_SHARE", stream_share if kind == "writers" else 0.0)
        return trial.kl(effort="quick", embedding_bits=4, pin=("*_proj=8",))

    unfitted = kl_fitting(None)
    assert kl_fitting("readers") < 0.9 * unfitted
    assert kl_fitting("writers") < 0.9 * unfitted
    assert kl_fitting("head") < 0.97 * unfitted


def spoil_codes(student):
    """One code in ten goes a step towards zero."""
    layer = student.layers[1].mlp.down_proj
    codes = layer.quantized.codes.clone()
    codes.view(-1)[::10] -= codes.view(-1)[::10].sign()
    layer.quantize(replace(layer.quantized, codes=codes))


def spoil_scales(student):
    layer = student.layers[1].mlp.down_proj
    signs = torch.tensor([[1.0], [-1.0]]).repeat(layer.shape[0] // 2, 1)
    layer.quantize(replace(layer.quantized, scales=layer.quantized.scales * (1 + 0.1 * signs)))


def spoil_norm(student):
    student.norm.weight = frozen(student.norm.weight * 1.1)


@pytest.mark.parametrize(("spoil", "code_speed"), [(spoil_codes, 10), (spoil_scales, 0), (spoil_norm, 0)])
def test_distillation_repairs_what_was_spoilt(trial, monkeypatch, spoil, code_speed):
    """The teacher lies on the grid, so the student could match it exactly. Higher rates make up for few steps."""
    monkeypatch.setattr(distillation, "GAIN_RATE", 15 * distillation.GAIN_RATE)
    monkeypatch.setattr(distillation, "CODE_RATE", code_speed * distillation.CODE_RATE)
    if code_speed:  # and the gains are held still, so that the codes must do it
        monkeypatch.setattr(distillation, "CODE_TOKENS", 0)
        monkeypatch.setattr(distillation, "GAIN_RATE", 0)
    teacher = trial.quantized(pin=("self_attn.*=8", "gate_proj=8", "up_proj=8", "layers.0.*=8"))
    spoil(student := fork(teacher))
    trained = distillation.distill(student, teacher, tiny.random_tokens(400, 16), seed=0)
    expected, before, after = (decoder(trial.text).flatten(0, 1) for decoder in (teacher, student, trained))
    assert divergence(expected, after).mean() < 0.6 * divergence(expected, before).mean()


def test_codes_are_fixed_nearest_first_and_then_stay():
    start = QuantizedWeight(Grid(4), torch.zeros(10, 100, dtype=torch.int8), torch.ones(10, 1))
    weights = [Relaxed(start, torch.float32, trains_codes=True) for _ in range(2)]
    moves = torch.linspace(0, 0.49, 2000).view(2, 10, 1, 100)
    for weight, move in zip(weights, moves, strict=True):
        weight.latent.data += move
    distillation.fix_nearest(weights, 0.25)
    assert torch.equal(torch.stack([weight.free for weight in weights]).flatten(), torch.arange(2000) >= 1500)
    for weight in weights:
        weight.latent.data += 0.3
    distillation.fix_nearest(weights, 0)
    assert torch.stack([weight.result().codes for weight in weights]).flatten().tolist() == [0] * 1500 + [1] * 500


def test_max_effort_distills_away_an_error_that_the_layers_fit_left(trial, monkeypatch):
    monkeypatch.setattr(layerwise, "refitted", lambda matrix, _fit: 1.1 * matrix)
    monkeypatch.setattr(distillation, "GAIN_RATE", 15 * distillation.GAIN_RATE)
    options = {"effort": "max", "calibration_samples": 96, "pin": ("self_attn.*=8", "gate_proj=8", "up_proj=8")}
    distilled = trial.kl(**options)
    monkeypatch.setitem(EFFORTS, "max", replace(EFFORTS["max"], distill=False))
    assert distilled < 0.75 * trial.kl(**options)


def test_distillation_that_does_harm_is_discarded(trial, kl, monkeypatch):
    undistilled = kl(effort="standard")
    monkeypatch.setattr(distillation, "GAIN_RATE", 0.5)
    assert trial.kl(effort="max") == undistilled


def test_the_heads_rarest_bands_get_four_bits(tmp_path):
    spans = bands(tiny.TOKENS)
    with tiny.editing(tiny.write_checkpoint(tmp_path)) as model:
        for index in (1, 5):
            model.lm_head.weight[spans[index]] *= 0.05

    def narrow_bands(**options):
        codes = tiny.quantized(tmp_path, CONTEXT, **options).decoder.lm_head.quantized.codes
        return [index for index, span in enumerate(spans) if codes[span].int().abs().max() <= 8]

    assert narrow_bands() == [1, 5, 8]  # the last has only four rows
    assert narrow_bands(head_bits=8) == []


def test_mixed_precision_spends_its_bytes_where_they_gain_most(trial, kl, monkeypatch):
    smallest = sum(weight.size for weight in quantized_weights(trial.quantized()).values())
    options = {"effort": "standard", "target_size": (smallest + 16_000) / 1e6}
    best = trial.quantized(**options)
    assert smallest + 14_000 < sum(weight.size for weight in quantized_weights(best).values()) <= smallest + 16_000
    assert trial.kl_of(best) < 0.7 * kl(effort="standard")
    promotions = mixed_precision.promotions
    monkeypatch.setattr(mixed_precision, "promotions", lambda *given: promotions(*given)[::-1])
    assert trial.kl_of(best) < 0.8 * trial.kl(**options)


@pytest.mark.parametrize("costliest", ["layers.0.mlp.up_proj", "layers.1.self_attn.o_proj"])
def test_the_layer_that_costs_most_is_promoted_first(trial, costliest):
    decoder, grids = trial.model.decoder, tiny.settings(quantization_mode="int4").grids
    probes = {name: layer.matrix() for name, layer in weighted(decoder).items()}
    losses = dict.fromkeys(probes, 0.01) | {costliest: 1.0}
    first, second, *_ = mixed_precision.promotions(decoder, dict.fromkeys(probes, Grid(4)), losses, probes, grids)
    assert first.layers == second.layers == [costliest] and (first.grid, second.grid) == (Grid(4, 32), Grid(8))


def test_a_side_path_for_spikes_keeps_the_other_channels_fine(tmp_path, monkeypatch):
    with tiny.editing(tiny.write_checkpoint(tmp_path)) as model:
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight[5] *= 150
        mlp.up_proj.weight[5] *= 150
        mlp.down_proj.weight[:, 5] = 0
    trial = Trial(tmp_path)
    with_path = trial.kl("16a8w-rtn", kv_bits=16)
    monkeypatch.setattr(observers, "SPIKE_RATIO", torch.inf)
    assert with_path < 0.2 * trial.kl("16a8w-rtn", kv_bits=16)


def test_the_cache_is_widened_only_when_eight_bits_cost_too_much(tmp_path):
    """One RoPE pair of the keys is far larger than the rest. The transforms even it out; without them it stays."""
    with tiny.editing(tiny.write_checkpoint(tmp_path)) as model:
        attention = model.model.layers[0].self_attn
        attention.k_proj.weight[::16] *= 60
        attention.q_proj.weight[::16] /= 60
    trial = Trial(tmp_path)
    uneven, evened = (trial.quantized("16a8w-rtn", effort=effort) for effort in ("none", "quick"))
    assert [decoder.layers[0].self_attn.key.encoding.bits for decoder in (uneven, evened)] == [16, 8]
    assert max(trial.kl_of(uneven), trial.kl_of(evened)) < 0.1 * trial.kl("16a8w-rtn", kv_bits=8)


def test_eight_bits_are_nearly_lossless(checkpoint):
    assert tiny.kl_from(checkpoint, tiny.quantized(checkpoint, quantization_mode="16a8w")) < 0.003


def test_the_same_seed_gives_the_same_weights(checkpoint):
    first, again, other = (
        quantized_weights(tiny.quantized(checkpoint, effort="standard", seed=seed).decoder) for seed in (1, 1, 2)
    )
    assert all(torch.equal(again[name].dequantize(), weight.dequantize()) for name, weight in first.items())
    assert not torch.equal(first["layers.0.mlp.up_proj"].codes, other["layers.0.mlp.up_proj"].codes)


def test_pins_and_bit_options_choose_the_grids(checkpoint):
    model = tiny.quantized(checkpoint, pin=("mlp.*=4g32", "model.layers.1.mlp.up_proj=8"), head_bits=4)
    grids = {name: weight.grid for name, weight in quantized_weights(model.decoder).items()}
    assert grids["layers.0.mlp.up_proj"] == Grid(4, 32, lpbq=True) and grids["layers.1.mlp.up_proj"] == Grid(8)
    assert grids["layers.1.self_attn.q_proj"] == grids["lm_head"] == Grid(4) and grids["embed_tokens"] == Grid(8)


def test_a_kl_target_is_met_with_only_some_layers_promoted(checkpoint):
    exact = api.load(checkpoint, 64)
    fresh = built_in_samples(exact, 16, 64, seed=7).tolist()  # text like that which it measures on, but unseen

    def measured(model):
        return score(EagerEngine(model.decoder), fresh, EagerEngine(exact.decoder), tiny.TOKENS).kl

    target = measured(tiny.quantized(checkpoint, calibration_samples=64, effort="standard")) / 3
    model = tiny.quantized(checkpoint, calibration_samples=64, target_kl=target, pin=("layers.0.*.q_proj=4",))
    assert measured(model) < 1.25 * target
    assert 0 < [weight.grid for weight in quantized_weights(model.decoder.layers).values()].count(Grid(8)) < 13
    assert model.decoder.layers[0].self_attn.q_proj.quantized.grid == Grid(4)


def test_more_text_at_max_goes_to_distillation_and_not_into_memory(trial, monkeypatch):
    monkeypatch.setitem(EFFORTS, "max", replace(EFFORTS["max"], gradient_samples=8, layer_samples=16))
    monkeypatch.setattr(distillation, "CODE_TOKENS", 1000 * CONTEXT)  # this model has far fewer codes than a real one
    held, fit_blocks = [], layerwise.LayerwiseFit.fit_blocks

    def noting(self, fitter, decoder, samples, work):
        held.append(len(samples))
        return fit_blocks(self, fitter, decoder, samples, work)

    monkeypatch.setattr(layerwise.LayerwiseFit, "fit_blocks", noting)
    few, many = (trial.kl(effort="max", calibration_samples=count) for count in (16, 1024))
    assert held == [16, 16] and many < 0.9 * few


def test_layers_too_wide_for_a_full_hessian_are_still_solved_and_ranked(trial, kl, monkeypatch):
    unpromoted = kl(effort="quick")
    monkeypatch.setattr(fisher, "WIDEST", 64)
    assert trial.kl(effort="quick", target_size=0.1) < 0.7 * unpromoted


def test_a_size_target_counts_the_compiled_graphs(bundle, checkpoint, command, tmp_path):
    smallest = (bundle[0] / "model.pte").stat().st_size
    flags = "--max_seq_len=160", "--prefill_len=64", "--limit=1", "--max_kl=1", "--no-verify"
    target = (smallest + 30_000) / 1e6
    assert command(llama, "--model", checkpoint, *flags, "--target_size", target, "-o", tmp_path)[0] == 0
    assert smallest < (tmp_path / "model.pte").stat().st_size <= smallest + 30_000


def test_a_kl_target_out_of_reach_fails(checkpoint):
    with pytest.raises(CheckFailed, match="out of reach"):
        tiny.quantized(checkpoint, target_kl=1e-4)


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
