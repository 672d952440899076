"""How a program's error grows over its whole context, when it keeps its own state all the way.

    python -m benchmarks.state BUNDLE --text FILE

Verification copies state in from eager mode between its calls, so it cannot show this. Decoding rounds a recurrent
state after every token, and prefill after every chunk.
"""

import argparse
from pathlib import Path

import torch

from eval.metrics import divergence
from runtime.cli import terminal
from runtime.engines.pytorch.eager import EagerEngine
from runtime.engines.runnable import Runnable

PARTS = 4


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--text", type=Path, required=True, help="at least as long as the context")
    args = parser.parse_args()
    terminal.quiet()
    model = Runnable(args.bundle)
    tokens = (model.tokenizer.prefix + model.tokenizer.encode(args.text.read_text()))[: model.context]
    expected = EagerEngine(model.opened.load().decoder).feed(tokens)[:, : len(model.tokenizer)]
    with model.start() as engine:
        for name, pieces in (("prefill", [tokens]), ("decoding", [[token] for token in tokens])):
            engine.rewind()
            logits = torch.cat([engine.feed(piece)[:, : len(model.tokenizer)] for piece in pieces])
            parts = ", ".join(f"{part.mean():.5f}" for part in divergence(expected, logits).chunk(PARTS))
            print(f"{name} {engine.label}; KL from eager, by quarter of {len(tokens)} tokens: {parts}", flush=True)


if __name__ == "__main__":
    main()
