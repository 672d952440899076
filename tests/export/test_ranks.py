"""Two CPU ranks on loopback give what one process gives."""

import json
import multiprocessing
import subprocess
import sys
from functools import partial

import pytest
import torch

import tiny
from export import llama
from runtime.checkpoint.digests import model_digest
from runtime.checkpoint.load import load_model
from runtime.checkpoint.save import save_model
from runtime.model.layers import quantized_weights
from runtime.quantized.taps import encodings


def test_torchrun_writes_one_bundle_as_good_as_a_single_process_does(checkpoint, tmp_path, command):
    flags = ["--model", checkpoint, "-X", "--max_seq_len=64", "--calibration_samples=33", "--limit=3", "--max_kl=1"]
    assert command(llama, *flags, "-o", tmp_path / "one")[0] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "export.llama"]
    run = subprocess.run([*torchrun, *flags, "-o", tmp_path / "two"], capture_output=True, text=True, check=False)
    assert run.returncode == 0 and run.stdout.count("Written to") == 1, run.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "two"]

    one, two = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("one", "two"))
    assert two["verification"]["top1"] > 0.9 and one["check"]["text"]["tokens"] == two["check"]["text"]["tokens"]
    assert two["check"]["text"]["reference_perplexity"] == pytest.approx(one["check"]["text"]["reference_perplexity"])
    models = (load_model(str(tmp_path / name / "quantized"), 64) for name in ("one", "two"))
    single, split = (tiny.kl_from(checkpoint, model, texts=128) for model in models)  # fewer would add their own noise
    assert split == pytest.approx(single, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"effort": "max"},
        {"quantization_mode": "16a4w-autoround", "iterations": 4, "effort": "none"},
        {"quantization_mode": "16a8w"},
    ],
    ids=str,
)
def test_in_float32_two_ranks_give_the_codes_and_ranges_of_one(checkpoint, tmp_path, monkeypatch, options):
    """In bfloat16, another batch shape flips a few codes, and those move the rest.

    In float32, the order of a sum does that for many seeds, which differ by processor. This takes one that agrees.
    """
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)

    def same(split, alone):
        pairs = zip(quantized_weights(split).values(), quantized_weights(alone).values(), strict=True)
        scales = [[encoding.scale for encoding in encodings(decoder).values()] for decoder in (split, alone)]
        same_codes = all((ours.codes == theirs.codes).float().mean() > 0.99 for ours, theirs in pairs)
        return same_codes and scales[0] == pytest.approx(scales[1], rel=0.02)

    def ranks_agree(seed):
        quantize = partial(tiny.quantized, checkpoint, 32, calibration_samples=9, seed=seed, **options)

        def run(rank):
            torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group-{seed}", rank=rank, world_size=2)
            save_model(quantize(), tmp_path / f"{seed}-{rank}")

        children = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in (0, 1)]
        for child in children:
            child.start()
        alone = quantize().decoder
        for child in children:
            child.join()
        first, second = (load_model(str(tmp_path / f"{seed}-{rank}"), 32) for rank in (0, 1))
        assert model_digest(first) == model_digest(second)
        return same(first.decoder, alone)

    assert any(map(ranks_agree, range(16)))
