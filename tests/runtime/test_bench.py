import json
import subprocess
import sys
from pathlib import Path

import pytest

from runtime import bench
from runtime.checkpoint.load import load_model
from runtime.decoding.loop import Decoding
from runtime.decoding.timing import peak_memory, time_once
from runtime.engines.pytorch.eager import EagerEngine

SHORT = "--prompt_tokens", 8, "--max_new_tokens", 4, "--runs", 1


def test_a_batch_is_timed_and_traced(checkpoint, command, tmp_path):
    status, out, _ = command(bench, checkpoint, *SHORT, "--batch-size", 3, "--json", "--profile", tmp_path / "trace")
    figures = json.loads(out.splitlines()[-1])
    assert status == 0 and not figures["emulated"] and 0 < figures["overhead"] < 1
    assert figures["prefill_tokens_per_second"] * figures["first_token_seconds"] == pytest.approx(3 * 8)
    assert any("softmax" in event["name"] for event in json.loads((tmp_path / "trace").read_text())["traceEvents"])


def test_the_work_that_is_counted_is_done(checkpoint):
    model, shapes = load_model(checkpoint, 64), []
    model.decoder.layers[0].register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape[:2]))
    model.decoder.lm_head.weight[:] = 0
    model.decoder.lm_head.weight[1], model.decoder.lm_head.weight[3] = 1, -1  # it can say nothing but stop tokens
    engine = EagerEngine(model.decoder)
    engine.copies = 3
    time_once(engine, model.tokenizer, [5] * 8, 4, Decoding(speculate=False))
    assert shapes == [(3, 8), (3, 1), (3, 1), (3, 1)]


def test_emulator_times_are_labelled(bundle, command):
    status, out, _ = command(bench, bundle[0], *SHORT, "--warmup", 0)
    assert status == 0 and "on the emulator" in out and "tokens/s" in out
    status, _, error = command(bench, bundle[0], "--batch_size", 2)
    assert status == 2 and "one sequence" in error


def test_peak_memory_counts_what_a_child_has_already_freed():
    before, script = peak_memory(), "b'x' * 200_000_000; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert 200e6 < peak_memory() - before < 260e6
        child.communicate(b"\n")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt_tokens", 250, "--max_new_tokens", 8], "context of 256"),
        (["--max_new_tokens", 1], "at least 2"),
        (["--warmup", -1], "--warmup"),
        (["--speculate"], "--prompt"),
        (["--profile", __file__], "new file"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_loading(checkpoint, command, flags, cause):
    status, _, error = command(bench, checkpoint, *flags)
    assert status == 2 and cause in error and len(error.splitlines()) == 1


def test_help_imports_no_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "runtime.bench", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert "--batch_size" in done.stdout and "runtime.cli.terminal" in done.stderr and "torch" not in done.stderr
