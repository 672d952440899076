"""Our Q4_0 beside `llama-quantize`'s files, all measured by llama.cpp's own tools.

python -m export.llama --model SOURCE -qmode q4_0 -o BUNDLE
python -m benchmarks.gguf BUNDLE --model SOURCE --text FILE --work FOLDER [--chunks N] [--speed]

KL is from the model in float16. The importance matrix is measured on the English passages that our own calibration
draws on, and so on none of --text. Each finished file in --work is used again, so give each model and text its own.
"""

import argparse
import json
import re
import subprocess
from pathlib import Path

from backends.gguf.installation import MISSING, find_llama_cpp
from backends.gguf.writer import write_gguf
from export.calibration.library import lists
from export.recipe.modes import EFFORTS
from export.recipe.options import Recipe
from runtime import bundle, defaults
from runtime.checkpoint.load import load_model

WINDOW = 512  # tokens in a chunk. The KL tool scores the second half of each
PLAIN, WEIGHTED, OURS = "llama-quantize Q4_0", "llama-quantize Q4_0, importance matrix", "Halfbyte Q4_0"
TARGETS = {PLAIN: 0.4, WEIGHTED: 0.6}  # the most that our KL may be, as a share of each one's
SIZE_TARGET = 1.05
ROUNDS = 3


class Tools:
    def __init__(self, work, threads):
        if (found := find_llama_cpp()) is None:
            raise SystemExit(f"{MISSING}.")
        self.folder, self.work, self.threads = found.programs, work, threads

    def run(self, name, *arguments):
        done = subprocess.run([self.folder / name, *map(str, arguments)], capture_output=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{name} failed:\n{done.stderr[-2000:]}")
        return done

    def kept(self, name, write):
        path = self.work / name
        if not path.exists():
            write(partial := self.work / f"partial-{name}")
            partial.rename(path)
        return path

    def reading(self, model):
        return "-m", model, "-c", WINDOW, "-b", WINDOW, "-t", self.threads, "-ngl", 0

    def importance(self, model, chunks):
        text = self.kept("calibration.txt", lambda path: path.write_text("\n\n".join(lists("en")["passages"])))
        flags = *self.reading(model), "-f", text, "--chunks", chunks, "--no-ppl"
        return self.kept(f"imatrix-{chunks}.gguf", lambda path: self.run("llama-imatrix", *flags, "-o", path))

    def quantized(self, model, kind, importance=None):
        flags = ("--imatrix", importance) if importance else ()
        name = f"{kind}-{importance.name}" if importance else f"{kind}.gguf"
        return self.kept(name, lambda path: self.run("llama-quantize", *flags, model, path, kind, self.threads))

    def logits(self, model, text, chunks):
        flags = *self.reading(model), "-f", text, "--chunks", chunks, "--kl-divergence-base"
        return self.kept(f"logits-{chunks}.bin", lambda path: self.run("llama-perplexity", *flags, path))

    def kl(self, model, logits):
        """The mean, its standard error, and how often the top token agrees, in percent."""

        def measure(path):
            done = self.run("llama-perplexity", *self.reading(model), "--kl-divergence-base", logits, "--kl-divergence")
            path.write_text(done.stdout + done.stderr)

        log = self.kept(f"kl-{logits.stem}-{bundle.sha256(model)[:16]}.txt", measure).read_text()
        mean, error = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", log).groups()
        return float(mean), float(error), float(re.search(r"Same top p:\s+(\S+)", log)[1])

    def speed(self, model):
        """Tokens a second, for a prompt and for decoding."""
        flags = "-m", model, "-t", self.threads, "-ngl", 0, "-p", 64, "-n", 16, "-r", 1, "-o", "json"
        return [test["avg_ts"] for test in json.loads(self.run("llama-bench", *flags).stdout)]

    def speeds(self, files):
        """The best of each file's. They take turns, since a machine's own speed drifts."""
        rounds = [{name: self.speed(path) for name, path in files.items()} for _ in range(ROUNDS)]
        return {name: [max(each[name][test] for each in rounds) for test in range(2)] for name in files}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--model", default=defaults.MODEL, help="the float model that the bundle was made from")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=16, help=f"of {WINDOW} tokens of --text")
    parser.add_argument("--imatrix_chunks", type=int, help="default: as many tokens as the bundle's effort reads")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--speed", action="store_true", help="also run llama-bench, which needs an idle machine")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    tools, effort = Tools(args.work, args.threads), bundle.read_manifest(args.bundle).recipe["effort"]

    floats = tools.kept("F16.gguf", lambda path: write_gguf(load_model(args.model), path))
    chunks = args.imatrix_chunks or EFFORTS[effort].samples * Recipe.calibration_seq_length // WINDOW
    importance, logits = tools.importance(floats, chunks), tools.logits(floats, args.text, args.chunks)
    files = {
        PLAIN: tools.quantized(floats, "Q4_0"),
        WEIGHTED: tools.quantized(floats, "Q4_0", importance),
        "llama-quantize Q4_K_M": tools.quantized(floats, "Q4_K_M"),
        OURS: args.bundle / "model.gguf",
    }
    print(f"{args.model}, --effort {effort}, {args.chunks} chunks of {args.text.name}, {chunks} for the matrix")
    kls, sizes = {}, {name: path.stat().st_size for name, path in files.items()}
    speeds = tools.speeds(files) if args.speed else {}
    for name, path in files.items():
        kls[name], error, agreed = tools.kl(path, logits)
        speed = "  {:.0f} prompt and {:.1f} decoded tokens/s".format(*speeds[name]) if speeds else ""
        print(f"{name:40}{sizes[name] / 1e6:7.1f} MB  KL {kls[name]:.4f} ± {error:.4f}  top token {agreed:.1f}%{speed}")
    for name, target in TARGETS.items():
        kl, size = kls[OURS] / kls[name], sizes[OURS] / sizes[name]
        outcome = "met" if kl <= target and size <= SIZE_TARGET else "MISSED"
        print(f"Of {name}: {kl:.2f} of the KL (target {target}), {size:.3f} of the size ({SIZE_TARGET}): {outcome}")


if __name__ == "__main__":
    main()
