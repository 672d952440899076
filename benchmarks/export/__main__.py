"""Times an export, stage by stage, beside another exporter in the same run.

    python -m benchmarks.export --peer "python other_exporter.py OUT" -- -qmode 16a8w --max_seq_len 512 --no-verify
    python -m benchmarks.export --models SMALL LARGER LARGEST -- --effort quick

Memory is the peak of the whole process tree, so the compiler's child processes count, and so do mapped files.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from operator import truediv
from pathlib import Path

import psutil

from runtime import defaults


def measure(command):
    """Seconds, and peak GiB resident."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed.")
    return time.perf_counter() - began, peak / 2**30


def export(model, flags, folder):
    """Millions of weights, seconds and GiB."""
    seconds, memory = measure([sys.executable, "-m", "export.llama", "--model", model, *flags, "-o", folder])
    manifest = json.loads((folder / "manifest.json").read_text())
    for stage, spent in manifest["seconds"].items():
        print(f"{stage:<30}{spent:7.1f} s")
    print(f"{model}: {seconds:.0f} s, {memory:.2f} GiB, KL {manifest['check']['text']['kl']:.4f}", flush=True)
    return manifest["weights"] / 1e6, seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flags", nargs="*", help="for export.llama, after --")
    parser.add_argument("--models", nargs="+", default=[defaults.MODEL], help="with several, shows how the cost grows")
    parser.add_argument("--peer", type=shlex.split, help="the other exporter's command line")
    parser.add_argument("--out", type=Path, help="keep the bundles here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = sorted(export(model, args.flags, Path(args.out or scratch) / Path(model).name) for model in args.models)
    smallest = _, seconds, memory = runs[0]
    for run in runs[1:]:
        print(
            "{:.1f} times the weights: {:.1f} times the time, {:.1f} times the memory".format(
                *map(truediv, run, smallest, strict=True)
            )
        )
    if args.peer:
        peer_seconds, peer_memory = measure(args.peer)
        print(f"Peer: {peer_seconds:.0f} s, {peer_memory:.2f} GiB")
        print(f"{peer_seconds / seconds:.1f} times as fast, in {memory / peer_memory:.0%} of the memory")


if __name__ == "__main__":
    main()
