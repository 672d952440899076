"""Times quantizing and calibrating on a GPU, with random weights in a real model's shape.

    python -m benchmarks.gpu --shape llama-3-8b --effort quick
    python -m benchmarks.gpu --shape small --beside-cpu

Memory is the most that PyTorch reserved. The CUDA context comes on top, and is given apart.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from rich.console import Console

from benchmarks.shapes import SHAPES, write_checkpoint
from export import api
from runtime.cli import terminal
from runtime.model.layers import place
from runtime.model.model import fork
from runtime.system import heap
from runtime.system.progress import journal, stage


def run(source, args, device):
    # A random model has no rare tokens, so two runs would narrow different parts of its head.
    options = {"quantization_mode": args.mode, "effort": args.effort, "head_bits": 8 if args.beside_cpu else None}
    began = time.perf_counter()
    with journal(Console()):
        with stage("Loading"):
            exact = api.load(source)
        model = api.quantize(exact, api.Recipe(**options, device=device))
    seconds = time.perf_counter() - began
    print(f"{args.shape}, {args.mode}, {args.effort}, on {device}: {seconds:.0f} s; KL {model.history.stages}")
    return exact, model, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--mode", default="16a4w-hqq")
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--beside-cpu", action="store_true", help="do the same on the CPU, and compare the results")
    args = parser.parse_args()
    terminal.quiet()
    heap.tune_allocators()
    with tempfile.TemporaryDirectory() as folder:
        source = write_checkpoint(args.shape, Path(folder) / "model", "cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        exact, model, seconds = run(source, args, "cuda")
        free, total = torch.cuda.mem_get_info()
        reserved, context = torch.cuda.max_memory_reserved(), total - free - torch.cuda.memory_reserved()
        print(f"{torch.cuda.get_device_name()}: {reserved / 1e9:.2f} GB, and {context / 1e9:.2f} GB of context")
        if args.beside_cpu:
            _, other, cpu_seconds = run(source, args, "cpu")
            kls = [api.evaluate(each, reference=exact, limit=2).kl for each in (model, other)]
            print(f"{cpu_seconds / seconds:.1f} times as fast as the CPU; KL {kls[0]:.5f} against its {kls[1]:.5f}")
            place(moved := fork(model.decoder), torch.device("cpu"))
            apart = api.evaluate(model, reference=replace(model, decoder=moved), limit=2).kl
            print(f"The GPU's model, run on both: KL {apart:.6f} between them")


if __name__ == "__main__":
    main()
