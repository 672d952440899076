"""Models of unusual shapes and values, through the real compilers and runtimes."""

import pytest
import torch

import tiny
from backends.qnn import lower
from backends.qnn.host.engine import QnnEngine
from backends.xnnpack.engine import XnnpackEngine
from backends.xnnpack.target import XnnpackTarget
from eval.metrics import divergence
from export import api
from export.quantize.activations import widen_steps
from export.recipe.options import Recipe
from export.recipe.settings import Settings
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.layers import quantized_weights
from runtime.quantized.weights import SMALLEST_SCALE, QuantizedWeight
from runtime.system.errors import Refusal

CHUNK = 8


@pytest.fixture(scope="module")
def compiler():
    with lower.Compiler() as started:
        yield started


def one_layer(folder, shape, **options):
    return tiny.quantized(tiny.write_checkpoint(folder, num_hidden_layers=1, **shape), 32, effort="none", **options)


def kl_from_eager(model, engine):
    """Over two prefill chunks and two decode steps."""
    tokens = tiny.random_tokens(2 * CHUNK + 2)
    logits = torch.cat([engine.feed(piece.tolist()) for piece in tokens.split([CHUNK, CHUNK, 1, 1])])
    expected = EagerEngine(model.decoder).feed(tokens.tolist())
    return divergence(expected[:, : tiny.TOKENS], logits[:, : tiny.TOKENS]).mean()


def kl_on_emulator(model, compiler, folder):
    compiler.compile(lower.build_program(model, CHUNK), "SM8650", folder / "test.pte")
    with QnnEngine(folder / "test.pte") as engine:
        return kl_from_eager(model, engine)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"num_attention_heads": 2, "intermediate_size": 48}, {"group_size": 16}),
        ({"num_attention_heads": 1, "intermediate_size": 5, "hidden_size": 63, "vocab_size": 261}, {}),
    ],
    ids=["an odd number of blocks of 16", "one query head and odd sizes"],
)
def test_one_key_value_head_goes_head_by_head_on_qnn(tmp_path, compiler, shape, options):
    model = one_layer(tmp_path, shape | {"num_key_value_heads": 1}, kv_bits=16, **options)
    assert kl_on_emulator(model, compiler, tmp_path) < 0.002


def test_narrow_heads_are_right_in_a_long_prefill_call(tmp_path, compiler):
    """The fault shows only where two layers read the same rotary rows."""
    source = tiny.write_checkpoint(tmp_path, num_key_value_heads=1, head_dim=48, max_position_embeddings=512)
    model = tiny.quantized(source, 512, effort="none", calibration_samples=2)
    compiler.compile(lower.build_program(model, 128), "SM8650", tmp_path / "test.pte")
    tokens = tiny.random_tokens(128).tolist()
    with QnnEngine(tmp_path / "test.pte") as engine:
        assert divergence(EagerEngine(model.decoder).feed(tokens), engine.feed(tokens)).mean() < 0.005


def test_htp_v69_decodes_several_key_value_heads(tmp_path, compiler):
    recipe = Recipe(soc_model="SM8450", prefill_len=CHUNK)
    model, target = one_layer(tmp_path, {"head_dim": 64}, kv_bits=8), Settings.of(recipe).quantize.target
    compiler.compile(target.build(model), target.soc.model, tmp_path / "test.pte")
    with QnnEngine(tmp_path / "test.pte") as engine:
        assert kl_from_eager(model, engine) < 0.005


def test_odd_sizes_keep_4_bits_on_xnnpack(tmp_path):
    shape = {"hidden_size": 63, "intermediate_size": 129, "vocab_size": 261, "num_attention_heads": 3}
    options = {"quantization_mode": "8da4w", "embedding_bits": 4, "head_bits": 4}
    model = one_layer(tmp_path, shape | {"num_key_value_heads": 1}, **options)
    grids = {name.split(".")[-1]: str(weight.grid) for name, weight in quantized_weights(model.decoder).items()}
    assert grids.pop("o_proj") == "4-bit groups of 32" and set(grids.values()) == {"4-bit per-channel"}
    XnnpackTarget().lower(model, tmp_path, True)
    assert kl_from_eager(model, XnnpackEngine(tmp_path / "model.pte")) < 0.001


def test_a_huge_head_weight_compiles(tmp_path, compiler):
    model = api.load(tiny.write_checkpoint(tmp_path, num_hidden_layers=1, vocab_size=tiny.TOKENS + 28), 32)
    head = model.decoder.lm_head.matrix().clone()
    head[7, 3] = 60000
    model.decoder.lm_head.assign(head)
    model = api.quantize(model, api.Recipe(effort="none", kv_bits=16))
    compiled = compiler.compile(lower.build_program(model, CHUNK), "SM8650", tmp_path / "test.pte")
    assert all(traffic["read_total"] for traffic in compiled.traffic.values())


def test_extreme_rows_are_lowered_as_eager_has_them(tmp_path, compiler):
    """Rows too small for their biases on each grid, and one embedding row that dwarfs the others."""
    pins = ("*.o_proj=4g32", "*.down_proj=8")
    model = one_layer(tmp_path, {"attention_bias": True, "mlp_bias": True}, kv_bits=16, pin=pins)
    block = model.decoder.layers[0]
    layers = block.self_attn.v_proj, block.self_attn.o_proj, block.mlp.down_proj
    for layer in layers:
        codes, scales = layer.quantized.codes.clone(), layer.quantized.scales.clone()
        codes[:16], scales[:16] = 0, SMALLEST_SCALE
        scales[16:32] /= 2**14
        layer.quantize(QuantizedWeight(layer.quantized.grid, codes, scales))
    table = model.decoder.embed_tokens.quantized
    scales = table.scales.clone()
    scales[2] *= 1e5
    model.decoder.embed_tokens.quantize(QuantizedWeight(table.grid, table.codes, scales))
    with pytest.raises(Refusal, match=r"v_proj\.bias does not fit"):
        lower.build_program(model, CHUNK)

    before = [layer.matrix() for layer in layers]
    widen_steps(model, tiny.settings().target)
    fitted = [layer.quantized for layer in layers]
    for layer, matrix in zip(layers, before, strict=True):
        assert torch.equal(layer.matrix()[32:], matrix[32:]) and (layer.matrix() - matrix).abs().max() < 1e-4
        assert torch.equal(layer.quantized.grid.snap(layer.quantized.scales), layer.quantized.scales)
    widen_steps(model, tiny.settings().target)
    assert all(layer.quantized is weight for layer, weight in zip(layers, fitted, strict=True))
    assert kl_on_emulator(model, compiler, tmp_path) < 0.002
