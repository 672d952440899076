"""Times an export, stage by stage, beside another exporter in the same run.

    python -m benchmarks.export --peer "python other_exporter.py OUT"
    python -m benchmarks.export --models SMALL LARGER LARGEST -- --effort quick

Without flags it times the exports that have a target. Memory is the peak of the whole process tree, so the
compiler's child processes count, and so do mapped files.
"""

import argparse
import json
import os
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

UNVERIFIED = ["-qmode", "16a8w", "--max_seq_len", "512", "--no-verify"]
# Each export's flags, its threads if not all, and the share of the peer's time that it should take at most.
TARGETS = {
    "default": (["--max_seq_len", "512"], None, 0.5),
    "16a8w": (UNVERIFIED, None, 0.1),
    "16a8w-one-thread": (UNVERIFIED, 1, 0.1),
}


def measure(command, threads=None):
    """Seconds, and peak GiB resident."""
    began, peak = time.perf_counter(), 0
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    if threads:
        process.cpu_affinity(process.cpu_affinity()[:threads])
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{shlex.join(map(str, command))} failed.")
    return time.perf_counter() - began, peak / 2**30


def export(model, flags, folder, threads=None):
    """Millions of weights, seconds and GiB."""
    seconds, memory = measure([sys.executable, "-m", "export.llama", "--model", model, *flags, "-o", folder], threads)
    manifest = json.loads((folder / "manifest.json").read_text())
    for stage, spent in manifest["seconds"].items():
        print(f"{stage:<30}{spent:7.1f} s")
    print(f"{folder.name}: {seconds:.0f} s, {memory:.2f} GiB, KL {manifest['check']['text']['kl']:.4f}", flush=True)
    return manifest["weights"] / 1e6, seconds, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flags", nargs="*", help="for export.llama, after --")
    parser.add_argument("--models", nargs="+", default=[defaults.MODEL], help="with several, shows how the cost grows")
    parser.add_argument("--peer", type=shlex.split, help="the other exporter's command line")
    parser.add_argument("--out", type=Path, help="keep the bundles here")
    args = parser.parse_args()
    cases = {"flags": (args.flags, None, None)} if args.flags else TARGETS
    smallest = {}
    with tempfile.TemporaryDirectory() as scratch:
        for case, (flags, threads, _) in cases.items():
            folders = {model: Path(args.out or scratch) / f"{Path(model).name}-{case}" for model in args.models}
            smallest[case], *larger = sorted(export(model, flags, folders[model], threads) for model in args.models)
            for run in larger:
                growth = map(truediv, run, smallest[case], strict=True)
                print("{:.1f} times the weights: {:.1f} times the time, {:.1f} times the memory".format(*growth))
    if args.peer:
        peer_seconds, peer_memory = measure(args.peer)
        print(f"Peer: {peer_seconds:.0f} s, {peer_memory:.2f} GiB")
        for case, (_, seconds, memory) in smallest.items():
            target = f" (target {cases[case][2]})" if cases[case][2] else ""
            print(f"{case}: {seconds / peer_seconds:.3f} of its time{target}, {memory / peer_memory:.2f} of its memory")


if __name__ == "__main__":
    main()
