"""Two CPU ranks on loopback give what one process gives."""

import subprocess
import sys

import pytest

import tiny
from eval.metrics import divergence
from export import llama
from runtime.bundle import read_manifest
from runtime.checkpoint.load import load_model


@pytest.mark.parametrize("flags", ["--effort max --eval-only", "-qmode 8da4w-autoround --iterations 8 --effort quick"])
def test_two_ranks_quantize_as_one_does(checkpoint, tmp_path, command, flags):
    arguments = ["--model", checkpoint, *flags.split(), "--max_seq_len=64", "--calibration_samples=33", "--limit=3"]
    assert command(llama, *arguments, "--max_kl=1", "-o", tmp_path / "one")[0] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "export.llama"]
    run = subprocess.run([*torchrun, *arguments, "--max_kl=1", "-o", tmp_path / "two"], capture_output=True, text=True)
    assert run.returncode == 0 and run.stdout.count("Written to") == 1, run.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]

    one, two = (read_manifest(tmp_path / name)["check"]["text"] for name in ("one", "two"))
    assert one["tokens"] == two["tokens"] and two["reference_perplexity"] == pytest.approx(one["reference_perplexity"])
    tokens, models = (
        tiny.random_tokens(8, 64),
        [load_model(str(tmp_path / n / "quantized"), 64) for n in ("one", "two")],
    )
    assert tiny.kl_from(checkpoint, models[1]) == pytest.approx(tiny.kl_from(checkpoint, models[0]), rel=0.1)
    # A sum in another order flips a few codes, and those move others. The first layer has nothing before it.
    first, second = (model.decoder.layers[0].self_attn.q_proj.quantized for model in models)
    assert (first.codes == second.codes).float().mean() > 0.8
    assert divergence(*(model.decoder(tokens)[..., : tiny.TOKENS] for model in models)).mean() < 2 * one["kl"]
