"""Checkpoints from quantization-aware training keep their codes."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, PerGroup

import tiny
from export import api
from export.quantize.trained_grids import codes_on
from runtime.quantized.weights import Grid

LAYER = "layers.1.mlp.down_proj"


def quantize_with_torchao(folder, granularity):
    config = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=granularity)
    source = tiny.write_checkpoint(folder / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=transformers.TorchAoConfig(config)
    )
    model.save_pretrained(folder / "torchao")
    tiny.byte_tokenizer().save_pretrained(folder / "torchao")
    return model


def exported_codes(source, out, **options):
    recipe = api.Recipe(max_seq_len=64, limit=1, **options)
    manifest = api.lower(api.quantize(api.load(source), recipe), out, recipe)
    assert max(manifest["verification"]["kl"].values()) < 0.02
    return api.load(out).decoder.get_submodule(LAYER).quantized.codes


@pytest.mark.parametrize(("granularity", "backend"), [(PerGroup(32), "xnnpack"), (PerAxis(0), "qnn")])
def test_torchaos_codes_reach_the_program(tmp_path, granularity, backend):
    codes = quantize_with_torchao(tmp_path, granularity).model.get_submodule(LAYER).weight.qdata
    assert torch.equal(exported_codes(tmp_path / "torchao", tmp_path / "out", backend=backend), codes)


def test_torchaos_pickle_is_read_too(tmp_path):
    model = quantize_with_torchao(tmp_path, PerGroup(32))
    (tmp_path / "torchao" / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "torchao" / "pytorch_model.bin")
    matrix = api.load(tmp_path / "torchao").decoder.get_submodule(LAYER).matrix()
    torch.testing.assert_close(matrix, model.model.get_submodule(LAYER).weight.dequantize())


def test_float_weights_on_a_grid_keep_their_codes_unless_a_solver_is_asked_for(tmp_path):
    trained = quantize_with_torchao(tmp_path, PerGroup(32))
    with tiny.editing(tmp_path / "float") as model:
        for name, layer in model.model.layers.named_modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(trained.model.layers.get_submodule(name).weight.dequantize())
        model.bfloat16()
    codes = trained.model.get_submodule(LAYER).weight.qdata
    assert torch.equal(exported_codes(tmp_path / "float", tmp_path / "out", backend="xnnpack"), codes)
    solved = tiny.quantized(tmp_path / "float", backend="xnnpack").decoder.get_submodule(LAYER).quantized
    assert not torch.equal(solved.codes, codes)


@given(seed=st.integers(0, 999), high=st.integers(0, 7), dtype=st.sampled_from([torch.bfloat16, torch.float32]))
def test_any_grid_is_found_and_ordinary_weights_are_on_none(seed, high, dtype):
    generator, grid = torch.Generator().manual_seed(seed), Grid(4, 16)
    codes = torch.randint(-high - 1, high + 1, (4, 2, 16), generator=generator)
    matrix = (codes * torch.rand(4, 2, 1, generator=generator)).flatten(1).to(dtype)
    torch.testing.assert_close(codes_on(matrix, grid).dequantize(), matrix.float(), rtol=2**-7, atol=0)
    assert codes_on(torch.randn(4, 32, generator=generator).to(dtype), grid) is None
