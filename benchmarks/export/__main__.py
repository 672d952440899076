"""Times an export, stage by stage, beside another exporter in the same run.

    python -m benchmarks.export --peer "python other_exporter.py OUT" -- -qmode 16a8w --max_seq_len 512 --no-verify

Memory is the peak of the whole process tree, so the compiler's child processes count.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flags", nargs="*", help="for export.llama, after --")
    parser.add_argument("--peer", type=shlex.split, help="the other exporter's command line")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds, memory = measure([sys.executable, "-m", "export.llama", *args.flags, "-o", folder])
        manifest = json.loads((Path(folder) / "manifest.json").read_text())
    for stage, spent in manifest["seconds"].items():
        print(f"{stage:<30}{spent:7.1f} s")
    print(f"Halfbyte: {seconds:.0f} s, {memory:.2f} GiB")
    if args.peer:
        peer_seconds, peer_memory = measure(args.peer)
        print(f"Peer: {peer_seconds:.0f} s, {peer_memory:.2f} GiB")
        print(f"{peer_seconds / seconds:.1f} times as fast, in {memory / peer_memory:.0%} of the memory")


if __name__ == "__main__":
    main()
