"""Holds one long chat through libhalfbyte and through Python, and compares their greedy texts and their times.

python -m benchmarks.chat BUNDLE --runner build/host/halfbyte_runner
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from runtime.decoding.conversation import Conversation
from runtime.engines.runnable import Runnable
from runtime.qnn.sdk import library_folder

SYSTEM = "You are a friendly assistant. Keep your answers short."


def through_the_library(args, messages):
    flags = ["--chat", "--system", SYSTEM, "--temperature", "0", "--repetition_penalty", "1"]
    command = [args.runner, args.bundle, *flags, "--max_new_tokens", str(args.max_new_tokens)]
    environment = os.environ | {"LD_LIBRARY_PATH": str(library_folder())}
    out = subprocess.run(command, input="\n".join(messages).encode(), capture_output=True, check=True, env=environment)
    *parts, _ = re.split(r'\n(\{"prompt": .*\})\n', out.stdout.decode())
    return parts[::2], [json.loads(report) for report in parts[1::2]]


def through_python(args, messages):
    model = Runnable(args.bundle)
    talk = Conversation(model.tokenizer, model.context, chat=True, system=SYSTEM)
    with model.start() as engine:
        began = time.perf_counter()
        answers = ["".join(talk.reply(engine, message, args.max_new_tokens)) for message in messages]
        return answers, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--runner", default="build/host/halfbyte_runner")
    parser.add_argument("--turns", type=int, default=40)
    parser.add_argument("--max_new_tokens", type=int, default=64)
    args = parser.parse_args()
    messages = Path(__file__).with_name("turns.txt").read_text(encoding="utf-8").splitlines()[: args.turns]

    answers, reports = through_the_library(args, messages)
    expected, python_seconds = through_python(args, messages)
    same = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
    total = {key: sum(report[key] for report in reports) for key in ("dropped_turns", "prefill_s", "decode_s")}
    read = sum(len(report["prompt"]) - report["cached"] for report in reports)
    written = sum(len(report["tokens"]) for report in reports)
    seconds = total["prefill_s"] + total["decode_s"]
    print(f"{same} of {len(messages)} answers are Python's; {total['dropped_turns']} turns were dropped")
    print(f"{read} tokens read in {total['prefill_s']:.1f} s, and {written} written in {total['decode_s']:.1f} s")
    print(f"opened in {reports[0]['load_s']:.2f} s; the chat took {seconds / python_seconds:.2f} of Python's time")
    return same != len(messages)


if __name__ == "__main__":
    sys.exit(main())
