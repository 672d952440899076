"""Times an XNNPACK bundle on this CPU beside another exporter's file, and beside llama.cpp, in one run.

    python -m benchmarks.decode BUNDLE --peer other.pte --llama-bench PATH --gguf q4_0.gguf

Both files run under ExecuTorch's stock TextLLMRunner, in turns. Each figure is the median of the repeats.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from backends.xnnpack.engine import executorch_runtime
from eval.text import BUILT_IN
from runtime.cli import terminal
from runtime.decoding.loop import Decoding, generate
from runtime.decoding.timing import median, time_once
from runtime.engines.runnable import Runnable

PROMPTS, TOKENS = (16, 384), 96
PASSAGE = 110  # tokens that the repeating task copies


def stock(runner, prompt):
    """The text, and prefill seconds and decode tokens/s."""
    from executorch.extension.llm.runner import GenerationConfig

    pieces, times = [], []
    config = GenerationConfig(echo=False, max_new_tokens=TOKENS, temperature=0)
    runner.reset()
    began = time.perf_counter()
    runner.generate(prompt, config, lambda piece: (pieces.append(piece), times.append(time.perf_counter())))
    return "".join(pieces), times[0] - began, (len(times) - 1) / (times[-1] - times[0])


def llama_cpp(args, length):
    """The best of its settings, for prefill and for decoding after that prompt."""
    rows = []
    for test in (f"-p {length} -n 0", f"-p 0 -n {TOKENS} -d {length}"):
        flags = f"{test} -t {torch.get_num_threads()} -fa 0,1 -r {args.repeats} -o json".split()
        report = subprocess.run([args.llama_bench, "-m", args.gguf, *flags], capture_output=True, check=True).stdout
        rows.append(max(statistics.median(row["samples_ts"]) for row in json.loads(report)))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="a .pte of the same model")
    parser.add_argument("--llama-bench", help="built for this processor")
    parser.add_argument("--gguf")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    terminal.quiet()
    out = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), 1)  # the stock runner prints its text

    model = Runnable(str(args.bundle))
    engine, tokenizer = model.start(), model.tokenizer
    executorch_runtime()
    from executorch.extension.llm.runner import TextLLMRunner

    files = {"peer": args.peer, "ours": args.bundle / "model.pte"}
    runners = {name: TextLLMRunner(str(path), str(args.bundle / "tokenizer.json")) for name, path in files.items()}
    ids = tokenizer.encode(BUILT_IN.read_text())
    prompts = {f"{length} tokens": tokenizer.decode(ids[:length]) for length in PROMPTS}
    prompts["repeating"] = "\n\n".join([tokenizer.decode(ids[:PASSAGE])] * 2 + [tokenizer.decode(ids[:8])])

    print(f"{'prompt':<12}{'':<34}{'prefill/s':>10}{'decode/s':>10}   against the peer", file=out)
    for label, text in prompts.items():
        prompt, runs, own = tokenizer.encode(text), {name: [] for name in runners}, {False: [], True: []}
        for _ in range(args.repeats + 1):
            for name, runner in runners.items():
                runs[name].append(stock(runner, text))
            for speculate, timings in own.items():
                timings.append(time_once(engine, tokenizer, prompt, TOKENS, Decoding(speculate=speculate)))
        rows = {
            f"{name}, stock runner": (
                len(prompt) / statistics.median(run[1] for run in timed[1:]),
                statistics.median(run[2] for run in timed[1:]),
                "",
            )
            for name, timed in runs.items()
        }
        for speculate, timings in own.items():
            engine.rewind()
            written = tokenizer.backend.decode(
                list(generate(engine, tokenizer, prompt, TOKENS, Decoding(speculate=speculate)))
            )
            timing, same = median(timings[1:]), written == runs["ours"][0][0].removesuffix(tokenizer.backend.eos_token)
            remark = f"; {timing.overhead:.1%} outside the program; {'the same' if same else 'ANOTHER'} text"
            name = f"ours, our runner{', drafts' if speculate else ''}"
            rows[name] = timing.prefill_tokens_per_second, timing.decode_tokens_per_second, remark
        if args.llama_bench and label != "repeating":
            rows["llama.cpp"] = *llama_cpp(args, len(prompt)), ""
        base = rows["peer, stock runner"]
        for name, (prefill, decode, remark) in rows.items():
            ratios = f"{prefill / base[0]:.2f}, {decode / base[1]:.2f}"
            print(f"{label:<12}{name:<34}{prefill:10.0f}{decode:10.0f}   {ratios}{remark}", file=out)


if __name__ == "__main__":
    main()
