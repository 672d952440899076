import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from backends.qnn import constants
from export import llama as cli
from runtime.bundle import sha256
from runtime.checkpoint.load import load_model
from runtime.model.layers import quantized_weights

FAST = "--effort", "quick", "--calibration_samples", 8, "--max_seq_len", 64, "--limit", 2, "--max-kl", 2


def test_a_whole_run_is_calm_and_ends_with_what_the_phone_needs(checkpoint, tmp_path):
    arguments = [sys.executable, "-m", "export.llama", "--model", checkpoint, "-qmode", "16a4w-hqq", *map(str, FAST)]
    run = subprocess.run([*arguments, "-o", tmp_path / "out"], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert all(line.endswith(" s") or line.startswith("Estimate: ") for line in run.stderr.splitlines()), run.stderr
    for fact in ("Perplexity", "on the emulator", "model.pte", "SM8650", "QNN runtime 2.53", "Longest prompt"):
        assert fact in run.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_manifest_lists_and_hashes_every_file(bundle):
    folder, manifest = bundle
    assert json.loads((folder / "manifest.json").read_text())["files"] == manifest["files"]
    assert {"model.pte", "emulator.pte", "tokenizer.json", "quantized/model.safetensors"} <= manifest["files"].keys()
    assert all(sha256(folder / name) == entry["sha256"] for name, entry in manifest["files"].items())
    assert manifest["target"]["tokenizer_mismatch"] is None
    assert manifest["stop_tokens"] == [1, 3]


def test_a_model_past_the_limit_is_not_lowered_and_its_weights_are_kept(checkpoint, tmp_path, command):
    status, _, error = command(cli, "--model", checkpoint, *FAST, "--max-kl", 0.0001, "-o", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out-unfinished"]
    assert status == 1 and "-G 32" in error and "out-unfinished" in error
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("*.pte"))
    assert load_model(str(tmp_path / "out-unfinished" / "quantized"), 64).is_quantized


def test_a_quantized_checkpoint_lowers_again_with_the_same_weights(bundle, tmp_path, command):
    source = bundle[0] / "quantized"
    arguments = "--max_seq_len", 200, "--soc-model", "8 Gen 2", "--no-verify", "--limit", 1, "--max-kl", 1
    status, out, error = command(cli, "--model", source, *arguments, "-o", tmp_path)
    assert status == 0 and "SM8550" in out and "Activation ranges" in error and "Weights" not in error
    before, after = (quantized_weights(load_model(str(path), 64).decoder) for path in (source, tmp_path / "quantized"))
    assert all(torch.equal(after[name].dequantize(), weight.dequantize()) for name, weight in before.items())
    assert (tmp_path / "model.pte").exists() and not (tmp_path / "emulator.pte").exists()


def test_the_default_folder_is_new_each_time(checkpoint, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert command(cli, "--model", checkpoint, "-qmode", "torchao-int4-rtn", *FAST)[0] == 0
    name = f"{Path(checkpoint).name}-int4-rtn"
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, f"{name}-2"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["-qmode", "16a3w"], "16a4w"),
        (["-qmode", "16a4w-awq"], "hqq"),
        (["-qmode", "int4", "--qnn"], "16a4w"),
        (["-qmode", "16a8w", "-G", 32], "4-bit"),
        (["-G", 24], "blocks of 16"),
        (["-qmode", "int4", "-G", 24], "do not divide"),
        (["--asymmetric"], "zero points"),
        (["--soc_model", "A17"], "SM8650"),
        (["--soc_model", "SM8350", "-G", 32], "v69"),
        (["--soc_model", "SM8450", "--kv-bits", 16], "v73"),
        (["--max_seq_len", 4096], "at most 256"),
        (["--max_seq_len", 0], "at least 8"),
        (["--max_seq_len", 64, "--prefill_len", 40], "half"),
        (["--max-kl", "nan"], "at least 0"),
        (["--pin", "nothing=8"], "matches no layer"),
        (["--pin", "v_proj"], "PATTERN=BITS"),
        (["--target-kl", 0.1, "--target-size", 5], "not both"),
        (["--target-size", 0.01], "With nothing promoted"),
        (["--text", "missing.txt"], "missing.txt"),
        (["--model", "/no/such/folder"], "neither a folder"),
        (["--wrong"], "--wrong"),
        (["-qmode", "int4", "--kv-bits", 8], "--kv_bits would do nothing"),
        (["-qmode", "int8", "--soc_model", "SM8750"], "--soc_model would do nothing"),
        (["--iterations", 5], "16a4w-autoround"),
        (["--effort", "none", "--no-act-order"], "--no-act_order would do nothing"),
        (["-X", "--effort", "none", "--calibration_prompt", "Once upon a time"], "uses no data"),
        (["--num_fewshot", 2], "No task"),
        (["--reference", "elsewhere"], "its own reference"),
        (["--qnn", "-X"], "different backends"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(checkpoint, tmp_path, command, arguments, named):
    status, out, error = command(cli, "--model", checkpoint, "-o", tmp_path / "out", *arguments)
    assert (status, out) == (2, "") and named in error and len(error.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


def test_help_imports_no_heavy_library():
    code = "import sys, export.llama, eval.llama, runtime.generate, runtime.inspect"
    code += "; export.llama.parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "export.recipe.options" in loaded and not {"torch", "transformers", "numpy"} & set(loaded)


def test_quantizing_and_checking_import_neither_executorch_nor_qnn(checkpoint, tmp_path):
    code = "import sys, export.llama; assert not export.llama.main(sys.argv[1:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", code, "--model", checkpoint, *map(str, FAST), "--eval-only", "-o", tmp_path]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert "export.weights.layerwise" in loaded and not {"executorch", "onnxruntime_qnn"} & set(loaded)


def test_without_the_qnn_wheel_the_rest_works_and_qnn_says_what_it_needs(checkpoint, tmp_path, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    status, _, error = command(cli, "--model", checkpoint, *FAST, "-o", tmp_path / "qnn")
    assert status == 2 and "x86-64 Linux" in error and "Calibration" not in error
    status, out, _ = command(cli, "--model", checkpoint, *FAST, "-X", "-o", tmp_path / "cpu")
    assert status == 0 and "on this CPU" in out and "tokenizer cannot" not in out
    assert command(cli, "--model", checkpoint, *FAST, "--eval-only", "-o", tmp_path / "checked")[0] == 0
    status, _, error = command(
        cli, "--model", checkpoint, *FAST, "--eval-only", "--target-size", 9, "-o", tmp_path / "s"
    )
    assert status == 2 and "x86-64 Linux" in error and "Calibration" not in error


def test_a_failed_verification_names_the_layer_and_ships_nothing(bundle, tmp_path, command, monkeypatch):
    filters = constants.filters

    def faulty(name, weight):
        return filters(name, replace(weight, scales=weight.scales * 2) if "1.mlp.down_proj" in name else weight)

    monkeypatch.setattr(constants, "filters", faulty)
    flags = "--model", bundle[0] / "quantized", "--kv-cache", "inplace", "--limit", 1, "--max-kl", 1
    status, _, error = command(cli, *flags, "-o", tmp_path / "out")
    assert status == 1 and "They first part in layer 1's MLP" in error and not list(tmp_path.rglob("*.pte"))
    assert "Do not ship this" in (tmp_path / "out-unfinished" / "report.html").read_text()
