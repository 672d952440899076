"""Planted sinks and key biases, in eager mode and on the real emulator."""

import pytest
import torch

import tiny
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import Compiler
from eval.metrics import divergence
from export import api
from export.quantize import observers, sinks
from export.transforms import keys
from runtime.checkpoint.digests import model_digest
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model import activations
from runtime.model.sinks import SinkPlan
from runtime.quantized.taps import encodings

WIDE = {"quantization_mode": "16a8w", "calibration_samples": None}  # so that the weights lose next to nothing
V69 = {"soc_model": "SM8450", "prefill_len": 48}
TEXT = tiny.random_tokens(96).index_fill(0, torch.tensor([1, 40, 70]), tiny.SINKS[1]).index_fill(0, torch.tensor(0), 0)


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    """The logits of TEXT: a prefill call that is wider than one tile, and then decode steps."""

    def run(model, **options):
        target = tiny.settings(**options or {"prefill_len": 48}).target
        path = tmp_path_factory.mktemp("emulated") / "test.pte"
        compiler.compile(target.build(model), target.soc.model, path)
        with QnnEngine(path) as engine:
            return torch.cat([engine.feed(TEXT[:48].tolist()), *(engine.feed([t]) for t in TEXT[48:72].tolist())])

    with Compiler() as compiler:
        yield run


def kl(expected, logits):
    count = min(len(expected), len(logits))
    return divergence(expected[:count, : tiny.TOKENS], logits[:count, : tiny.TOKENS]).mean().item()


def eager(model):
    return EagerEngine(model.decoder).feed(TEXT.tolist())


def exact(source):
    return tiny.transformers_logits(source, TEXT[None])[0]


@pytest.fixture(scope="module")
def sunk(tmp_path_factory):
    return tiny.quantized(tiny.write_with_sinks(tmp_path_factory.mktemp("sinks"), 1e5), 96, **WIDE)


@pytest.mark.parametrize(
    ("family", "size"),
    [("qwen2", 2e4), ("llama", 1e5), ("gemma3_text", 8e5)],
    ids=["qwen2", "llama", "a norm after the MLP"],
)
def test_a_sink_at_any_position_leaves_the_other_tokens_fine(tmp_path, monkeypatch, emulated, family, size):
    source = tiny.write_with_sinks(tmp_path, size, family)
    model = tiny.quantized(source, 96, **WIDE)
    limited = kl(exact(source), eager(model))
    monkeypatch.setattr(sinks, "SINK_RATIO", torch.inf)
    monkeypatch.setattr(observers, "SPIKE_RATIO", torch.inf)
    plain = kl(exact(source), eager(tiny.quantized(source, 96, **WIDE)))
    assert limited < 0.01 and limited < plain / 3
    assert kl(eager(model), emulated(model)) < 0.005


@pytest.mark.parametrize(
    "form",
    [V69, {"shards": 3, "prefill_len": 48}, {"kv_cache": "inplace"}],
    ids=["v69", "shards", "in place"],
)
def test_each_form_of_the_graph_carries_the_gain(sunk, emulated, form):
    assert any(plan.carries for plan in activations.sink_plans(sunk.decoder).values())
    assert kl(eager(sunk), emulated(sunk, **form)) < 0.005


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("plan", [SinkPlan(stream_limit=0.5), SinkPlan(in_mlp=True, product_limit=0.3)])
def test_gains_leave_the_float_logits_alone(tmp_path, family, plan):
    source = tiny.write_checkpoint(tmp_path, family, rms_norm_eps=1e-12)
    decoder = api.load(source, 96).decoder
    carries = plan.stream_limit is not None or family == "llama"  # a norm after the MLP takes its gain out again
    later = dict.fromkeys(["layers.1.self_attn", "layers.1.mlp"], SinkPlan(carries=carries))
    activations.set_sink_plans(decoder, {"layers.0.mlp": plan} | later)
    torch.testing.assert_close(decoder(TEXT[None])[0], exact(source), atol=1e-3, rtol=0)


def test_rows_of_tiny_weights_stay_tiny_on_v69(tmp_path, emulated):
    with tiny.editing(tiny.write_checkpoint(tmp_path, num_hidden_layers=1)) as source:
        source.model.layers[0].self_attn.o_proj.weight[:32] *= 2.0 ** -torch.arange(32)[:, None]
    model = tiny.quantized(tmp_path, 96, soc_model="SM8450", effort="none")
    assert kl(eager(model), emulated(model, **V69)) < 0.005


def test_a_model_with_no_sink_gets_no_more_ops(checkpoint):
    assert not activations.sink_plans(tiny.quantized(checkpoint, 96, **WIDE).decoder)


def test_a_key_bias_like_qwens_fits_an_8_bit_cache(tmp_path, monkeypatch, emulated):
    source = tiny.write_with_key_bias(tmp_path, 400)
    model = tiny.quantized(source, 96, kv_bits=8, **WIDE)
    assert kl(exact(source), eager(model)) < 0.01 and kl(eager(model), emulated(model)) < 0.005
    monkeypatch.setattr(keys, "LEAST_GAIN", torch.inf)
    assert kl(exact(source), eager(tiny.quantized(source, 96, kv_bits=8, effort="none", **WIDE))) > 0.1


def test_eager_mode_is_nearer_the_emulator_for_flooring_its_sums(tmp_path, monkeypatch, emulated):
    monkeypatch.setattr(sinks, "SINK_RATIO", torch.inf)  # so that the steps, and the floors, are coarse
    monkeypatch.setattr(observers, "SPIKE_RATIO", torch.inf)
    model = tiny.quantized(tiny.write_with_sinks(tmp_path, 300, layers=1), 96, effort="none")
    on_htp, floored = emulated(model), eager(model)
    activations.set_encodings(model.decoder, encodings(model.decoder), floors_sums=False)
    assert kl(on_htp, floored) < kl(on_htp, eager(model)) / 2


def test_gains_and_offsets_are_stored_and_hashed(sunk, tmp_path):
    biased = tiny.quantized(tiny.write_with_key_bias(tmp_path / "float", 400), 96, **WIDE)
    for name, model in {"sinks": sunk, "keys": biased}.items():
        loaded = api.load(api.save(model, tmp_path / name))
        assert torch.equal(eager(loaded), eager(model)) and model_digest(loaded) == model_digest(model)
    next(iter(activations.attentions(loaded.decoder).values())).key_offset.amounts += 1
    assert model_digest(loaded) != model_digest(biased)
