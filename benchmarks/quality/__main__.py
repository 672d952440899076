"""Our solvers and efforts beside auto-round, llmcompressor, torchao and SeqMSE, on the same grid and calibration text.

    python -m benchmarks.quality --text FILE ... [--languages FILE ...] --out FOLDER [--peers PYTHON] [RUN ...]

A run that FOLDER already holds is not repeated. Our rows have activations, cache, head and embedding
quantized. The peers' rows quantize the decoder's weights only, which favours them.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean

import torch

from eval.comparison import compare
from eval.tasks import TaskRun
from export.calibration.samples import HELD_OUT, built_in_samples
from export.recipe.modes import EFFORTS
from export.recipe.options import Recipe
from export.weights.plan import bits_per_weight
from runtime import defaults
from runtime.checkpoint.load import load_model
from runtime.cli import terminal
from runtime.model.layers import weighted
from runtime.quantized.weights import Grid
from runtime.system import heap

CONTEXT = 512
FIRST_WINDOWS, OTHER_WINDOWS = 8, 2  # of the first text, and of each other
OURS = {
    "rtn-none": "-qmode 16a4w-rtn --effort none",
    "hqq-none": "--effort none",
    "gptq-none": "-qmode 16a4w-gptq --effort none",
    "autoround-none": "-qmode 16a4w-autoround --effort none",
    "quick": "--effort quick",
    "standard": "",
    "seed-1": "--seed 1",
    "seed-2": "--seed 2",
    "de-zh": "--languages de,zh",
    "max": "--effort max",
    "max-4m-tokens": "--effort max --calibration_samples 16384",
    "max-8m-tokens": "--effort max --calibration_samples 32768",
    "head-8": "--seed 2 --head-bits 8",
    "head-4": "--head-bits 4",
    "blocks-32": "-G 32",
    "target-kl": "--target-kl 0.04",
    "16a8w": "-qmode 16a8w",
}
PEERS = ("auto-round", "llmcompressor", "llmcompressor-rotated", "torchao-hqq", "seq-mse")


def ours(name, args):
    folder = args.out / name
    if not folder.exists():
        flags = ["--model", args.model, "--max_seq_len", str(CONTEXT), "--max-kl", "9", "--eval-only", "-o", folder]
        subprocess.run(
            [sys.executable, "-m", "export.llama", *flags, *OURS[name].split()], check=True, stdout=sys.stderr
        )
    manifest = json.loads((folder / "manifest.json").read_text())
    return folder / "quantized", manifest["bits_per_weight"], manifest["seconds"]["Total"]


def peer(name, args):
    folder, samples, model = args.out / name, args.out / "samples.pt", load_model(args.model, CONTEXT)
    if not (folder / "seconds.json").exists():
        if not samples.exists():
            torch.save(built_in_samples(model, args.samples, Recipe.calibration_seq_length, Recipe.seed), samples)
        script = [Path(__file__).with_name("peers.py"), name, args.model, samples, folder]
        subprocess.run([args.peers, *script, "--iterations", str(args.iterations)], check=True, stdout=sys.stderr)
    bits = bits_per_weight(model.decoder, dict.fromkeys(weighted(model.decoder), Grid(4)))
    return folder, bits, json.loads((folder / "seconds.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", help=f"default: all of {', '.join([*OURS, *PEERS])}")
    parser.add_argument(
        "--text", type=Path, nargs="+", required=True, help="KL is given on each, perplexity on the first"
    )
    parser.add_argument("--languages", type=Path, nargs="+", default=[], help="KL is given on each, and their mean")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=defaults.MODEL)
    parser.add_argument("--peers", help="the python of an environment with the peers' packages")
    parser.add_argument("--iterations", type=int, default=200, help="for auto-round")
    standard = EFFORTS["standard"].samples + HELD_OUT
    parser.add_argument("--samples", type=int, default=standard, help="for the peers (default: the text of `standard`)")
    args = parser.parse_args()
    terminal.quiet()
    heap.tune_allocators()
    args.out.mkdir(parents=True, exist_ok=True)

    rows, (first_text, *other_texts) = {}, [*args.text, *args.languages]
    for name in args.runs or [*OURS, *(PEERS if args.peers else ())]:
        source, bits, seconds = (peer if name in PEERS else ours)(name, args)
        first, *others = (
            score
            for texts, limit in (([first_text], FIRST_WINDOWS), (other_texts, OTHER_WINDOWS))
            if texts
            for score in compare([str(source)], args.model, texts, TaskRun(()), CONTEXT, limit)[0].texts.values()
        )
        kls = [score.kl for score in (first, *others)]
        rows[name] = kls + ([mean(kls[len(args.text) :])] if args.languages else [])
        cells = " | ".join(f"{kl:.4f}" for kl in rows[name])
        print(f"| {name} | {cells} | {first.perplexity:.2f} | {bits:.2f} | {seconds:.0f} |", flush=True)
    if theirs := [kls for name, kls in rows.items() if name in PEERS]:
        best = [min(column) for column in zip(*theirs, strict=True)]
        for name in OURS.keys() & rows.keys():
            shares = ", ".join(f"{kl / least:.2f}" for kl, least in zip(rows[name], best, strict=True))
            print(f"{name}, as a share of the best peer's KL on each text: {shares}")


if __name__ == "__main__":
    main()
