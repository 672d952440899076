"""The share of decoding that libhalfbyte spends outside the model, at a vocabulary of 262,144.

The model has the shape of Gemma 3 270M, the smallest with that vocabulary. Its weights are random, so nearly every
token is a candidate, which is the sampler's worst case.

python -m benchmarks.sampling FOLDER --runner build/host/halfbyte_runner
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from backends.xnnpack.target import XnnpackTarget
from benchmarks.shapes import write_checkpoint
from export import api

SETTINGS = (
    "--temperature 0",
    "--temperature 1 --top_k 64 --top_p 0.95",
    "--temperature 1",
    "--temperature 0.7 --top_p 0.9 --repetition_penalty 1.1",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the model is written, and kept for another run")
    parser.add_argument("--runner", default="build/host/halfbyte_runner")
    args = parser.parse_args()
    if not (args.folder / "model.pte").exists():
        model = api.load(write_checkpoint("gemma-3-270m", args.folder / "float", "cpu"), 512)
        model = api.quantize(model, api.Recipe(quantization_mode="8da4w-rtn", effort="none"))
        XnnpackTarget().lower(model, args.folder, for_host=True)
    files = args.folder / "model.pte", "--tokenizer", args.folder / "float" / "tokenizer.json"
    for flags in SETTINGS:
        command = [args.runner, *files, "--ids", "1,9,8,7", "--stop", "", "--max_new_tokens", "64", *flags.split()]
        outputs = [subprocess.run(command, capture_output=True, check=True).stdout for _ in range(3)]
        runs = [json.loads(output.splitlines()[-1]) for output in outputs]
        share = statistics.median(1 - run["decode_model_s"] / run["decode_s"] for run in runs)
        call = statistics.median(run["decode_s"] / run["decode_calls"] for run in runs)
        print(f"{flags:56}{share:6.2%} of {1000 * call:.1f} ms a call")


if __name__ == "__main__":
    main()
