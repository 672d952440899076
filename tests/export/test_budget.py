"""The limits on the context, and the estimate of memory against a real peak."""

import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import tiny
from export import llama


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "sliding_window": 100, "max_position_embeddings": 2**20}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("long"), "mistral", **shape)


@pytest.mark.parametrize(
    ("flags", "longest"), [("", 32768), ("--eval-only", 32768), ("-qmode 8da4w --eval-only", 131072)]
)
def test_a_context_past_the_backends_limit_is_refused(long_model, command, tmp_path, flags, longest):
    arguments = "--model", long_model, "--max_seq_len", longest + 1, "-o", tmp_path / "out"
    status, _, errors = command(llama, *arguments, *flags.split())
    assert status == 2 and f"at most {longest} tokens" in errors and not list(tmp_path.iterdir())


def unmapped_memory(process):
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            memory = member.memory_info()
            total += memory.rss - memory.shared
    return total


def test_the_estimate_is_near_the_peak_at_a_long_context(long_model, tmp_path):
    flags = "-qmode 8da4w --effort none --limit 1 --max-kl 9 --max_seq_len 8192"
    command = [sys.executable, "-m", "export.llama", "--model", long_model, "-o", tmp_path / "out", *flags.split()]
    with (tmp_path / "log").open("w") as log, psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT) as export:
        peak = 0
        while export.poll() is None:
            peak = max(peak, unmapped_memory(export))
            time.sleep(0.05)
    printed = (tmp_path / "log").read_text()
    assert export.returncode == 0, printed
    estimate = float(re.search(r"Estimate: ([\d.]+) GiB of memory", printed)[1])
    assert estimate == pytest.approx(peak / 2**30, rel=0.3)
