import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize

import tiny
from export import llama as cli
from export.recipe.options import Recipe
from export.solvers import SOLVERS
from runtime.checkpoint.load import load_model
from runtime.checkpoint.save import save_model
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal

FP8 = Grid(8, floating=True)


@pytest.mark.parametrize("solver", ["hqq", "rtn"])
def test_rounding_is_that_of_compressed_tensors(solver):
    matrix = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) ** 3
    scales, kind = matrix.abs().amax(1, keepdim=True) / 448, QuantizationArgs(type="float", strategy="channel")
    torch.testing.assert_close(
        SOLVERS[solver].solve(matrix, FP8, None).dequantize(), fake_quantize(matrix, scales, None, kind)
    )


@pytest.mark.parametrize("save_format", ["packed", "int", "fake"])
def test_a_saved_model_is_the_same_here_and_in_transformers(checkpoint, tmp_path, save_format):
    model, tokens = tiny.quantized(checkpoint, quantization_mode="fp8"), tiny.random_tokens(2, 30)
    save_model(model, tmp_path, save_format)
    loaded, expected = load_model(str(tmp_path), 64).decoder, model.decoder(tokens)
    assert loaded.layers[0].mlp.up_proj.quantized.grid == FP8 and torch.equal(loaded(tokens), expected)
    torch.testing.assert_close(tiny.transformers_logits(tmp_path, tokens), expected, atol=1e-3, rtol=0)


def test_the_command_writes_a_checkpoint_and_no_program(checkpoint, command, tmp_path):
    status, out, _ = command(cli, "--model", checkpoint, "-qmode", "fp8", "--limit", 1, "-o", tmp_path / "out")
    assert status == 0 and "fp8" in out and not list(tmp_path.rglob("*.pte"))
    assert tiny.kl_from(checkpoint, load_model(str(tmp_path / "out" / "quantized"), 64)) < 0.05


@pytest.mark.parametrize("options", [{"quantization_mode": "fp8-gptq"}, {"group_size": 32}, {"head_bits": 4}])
def test_options_for_integer_grids_are_refused(options):
    with pytest.raises(Refusal, match="int8"):
        Recipe(**{"quantization_mode": "fp8"} | options)
