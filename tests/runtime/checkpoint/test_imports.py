"""Quantized checkpoints that other tools wrote, and ours as other tools and later releases read them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from eval.metrics import divergence
from export import api
from export import llama as cli
from runtime.engines.runnable import Runnable
from runtime.model.layers import quantized_weights

FIXTURES = Path(__file__).parents[2] / "fixtures"
FAST = "--effort", "quick", "--calibration_samples", 16


def fixture(name, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / name))
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder, load_file(folder / "expected.safetensors")


@pytest.mark.parametrize(
    "name", ["auto-round-symmetric", "auto-round-zero-points", "llmcompressor-channels", "llmcompressor-groups"]
)
def test_a_file_gives_the_logits_that_its_writer_gave(name, tmp_path):
    """The GPTQ format rounds the writer's scales to float16, which moves logits of size 5 by about 0.005."""
    folder, expected = fixture(name, tmp_path)
    model = api.load(folder, 32)
    tolerance = 0.02 if name.startswith("auto-round") else 1e-4
    assert len(quantized_weights(model.decoder)) == 7
    torch.testing.assert_close(model.decoder(expected["tokens"]), expected["logits"], atol=tolerance, rtol=0)


def pack(values):
    """Eight 4-bit values along the last axis to a word, lowest first."""
    words = (values.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1)
    return ((words + 2**31) % 2**32 - 2**31).int()


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2", "auto_round:gptq"])
def test_gptq_with_desc_act_and_both_zero_conventions(tmp_path, layout):
    folder = tiny.write_checkpoint(tmp_path / "gptq")
    dense = Path(shutil.copytree(folder, tmp_path / "dense"))
    floats = load_file(folder / "model.safetensors")
    stored = dict(floats)
    for name in [key.removesuffix(".weight") for key in floats if "_proj" in key]:
        rows, columns = stored.pop(f"{name}.weight").shape
        codes, zeros = torch.randint(16, (rows, columns)), torch.randint(16, (columns // 16, rows))
        scales, groups = (torch.rand(columns // 16, rows) / 40).half(), torch.randperm(columns) // 16
        floats[f"{name}.weight"] = ((codes - zeros[groups].T) * scales[groups].T.float()).contiguous()
        stored[f"{name}.qweight"], stored[f"{name}.scales"] = pack(codes).T.contiguous(), scales
        stored[f"{name}.qzeros"] = pack(zeros) - (0 if layout == "gptq_v2" else 0x11111111)
        stored[f"{name}.g_idx"], stored[f"{name}.bias"] = groups.int(), torch.zeros(rows)
    save_file(floats, dense / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / ("gptq_model-4bit-16g.safetensors" if layout == "gptq" else "model.safetensors"))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "desc_act": True, "checkpoint_format": layout}))
    tokens = tiny.random_tokens(2, 20)
    expected = tiny.transformers_logits(dense, tokens)
    torch.testing.assert_close(api.load(folder, 32).decoder(tokens), expected, atol=1e-3, rtol=0)


def test_an_import_on_the_htps_grid_lowers_unchanged(tmp_path, command):
    folder, _ = fixture("llmcompressor-channels", tmp_path)
    status, out, error = command(cli, "--model", folder, "--max_seq_len", 64, "--limit", 2, "-o", tmp_path / "out")
    assert status == 0 and "on the emulator" in out and "solved again" not in error
    before, after = (quantized_weights(api.load(path, 64).decoder) for path in (folder, tmp_path / "out" / "quantized"))
    assert all(torch.equal(after[name].dequantize(), weight.dequantize()) for name, weight in before.items())


def test_an_import_on_another_grid_is_solved_again_and_the_cost_is_given(tmp_path, command):
    folder, _ = fixture("auto-round-zero-points", tmp_path)
    arguments = "--max_seq_len", 64, "--limit", 2, "--eval-only", *FAST, "-o", tmp_path / "out"
    status, out, error = command(cli, "--model", folder, *arguments)
    assert status == 0 and "must be solved again" in error and "Solved again" in out
    cost = api.evaluate(api.load(tmp_path / "out" / "quantized"), reference=api.load(folder, 64), limit=2).kl
    assert f"{cost:.4f}" in out and cost > 0.001


def test_options_that_kept_weights_would_ignore_are_refused(bundle, tmp_path, command):
    for flags in (("-qmode", "16a8w"), ("-G", 32)):
        status, _, error = command(cli, "--model", bundle[0] / "quantized", *flags, "-o", tmp_path)
        assert status == 2 and "already solved" in error


def test_quantized_activations_of_another_tool_are_refused_by_name(tmp_path):
    folder, _ = fixture("llmcompressor-channels", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = {"num_bits": 8, "dynamic": True, "strategy": "token"}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(api.Refusal, match="input_activations"):
        api.load(folder)


@pytest.mark.parametrize(
    ("weights", "named"),
    [
        (None, "no group in quantization_config gives its `weights`"),
        ({"num_bits": "4"}, "weights.num_bits"),
        ({"num_bits": 2}, "do not fit the 2-bit"),
        ({"num_bits": 8}, "do not fit the 8-bit"),
    ],
)
def test_a_group_that_does_not_describe_its_tensors_is_refused(tmp_path, weights, named):
    folder, _ = fixture("llmcompressor-groups", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["weights"] = weights and group["weights"] | weights
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(api.Refusal, match=named):
        api.load(folder)


@pytest.mark.parametrize("save_format", ["packed", "int", "fake"])
@pytest.mark.parametrize(
    "options",
    [{"group_size": 32, "pin": ("v_proj=8",)}, {"quantization_mode": "int4", "group_size": 16, "asymmetric": True}],
    ids=["blocks", "zero points"],
)
def test_each_save_format_is_bit_exact_and_transformers_reads_it(checkpoint, tmp_path, save_format, options):
    model, tokens = tiny.quantized(checkpoint, **options), tiny.random_tokens(2, 64)
    loaded = api.load(api.save(model, tmp_path, save_format), 64)
    assert torch.equal(loaded.decoder(tokens), model.decoder(tokens))
    assert tiny.kl_from(tmp_path, loaded) < 0.005  # Transformers leaves activations in float


def test_a_fake_checkpoint_can_be_calibrated_again_or_compressed(checkpoint, tmp_path):
    model, tokens = tiny.quantized(checkpoint), tiny.random_tokens(2, 64)
    fake = api.save(model, tmp_path / "fake", "fake")
    assert torch.equal(api.load(fake / "float", 64).decoder(tokens), api.load(checkpoint, 64).decoder(tokens))
    packed = api.save(api.load(fake), tmp_path / "packed")
    assert torch.equal(api.load(packed).decoder(tokens), model.decoder(tokens))


@pytest.mark.parametrize("name", [f"format-{number}{backend}" for number in (1, 2, 3) for backend in ("", "-xnnpack")])
def test_every_format_still_opens(name):
    """Bundles stored when their format was fixed. Never write one again: add another beside it."""
    folder = FIXTURES / name
    expected, model = load_file(FIXTURES / f"{name}.safetensors"), api.load(folder / "quantized")
    assert (model.decoder.layers[0].mlp.spikes is not None) == (name == "format-1") and model.decoder.context == 32
    torch.testing.assert_close(model.decoder(expected["tokens"]), expected["logits"], atol=0.05, rtol=0)
    assert sum(weight.codes.long().sum() for weight in quantized_weights(model.decoder).values()) == expected["codes"]
    with Runnable(str(folder)).start() as engine:
        assert divergence(expected["logits"][0], engine.feed(expected["tokens"][0].tolist())).mean() < 0.005
