"""Counts the tokens that each call of a tree of drafts gives, on ordinary questions.

    python -m benchmarks.drafts OUT/quantized

The checkpoint runs in eager mode, which gives the emulator's tokens up to near ties, and far sooner. Answers that end
in a loop are left out, since any drafter gains on those.
"""

import argparse

import torch

from backends.qnn.contract import TREE_WIDTH
from eval.answers import ends_in_loop
from runtime.checkpoint.load import load_model
from runtime.cli import terminal
from runtime.decoding.loop import Decoding, generate
from runtime.decoding.sampling import Sampling
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model import masks
from runtime.model.draft_table import DraftTable
from runtime.model.layers import densify
from runtime.model.sinks import TokenGain

# Written by a model for this project. Nothing was tuned on them.
QUESTIONS = (
    "What should I pack for a week of hiking in autumn?",
    "How does a refrigerator keep food cold?",
    "Write a short note to my neighbour about their noisy dog.",
    "Why did the Roman Empire split in two?",
    "Give me a simple recipe for lentil soup.",
    "What is compound interest?",
    "How can I get better at public speaking?",
    "Write a Python function that counts the vowels in a word.",
)


class EagerTrees(EagerEngine):
    """Checks a tree in one pass, as the NPU's graph does."""

    tree_width = TREE_WIDTH

    def run_tree(self, tree):
        self.settle()
        decoder, start, gain = self.decoder, self.position, TokenGain()
        ancestors = torch.from_numpy(masks.ancestors(tree.parents))
        positions = start + ancestors.sum(1) - 1
        visible = torch.cat([torch.ones(len(ancestors), start, dtype=torch.bool), ancestors], 1)
        window, columns = decoder.config.window, torch.cat([torch.arange(start), positions])
        recent = masks.additive(masks.recent(positions, columns, window))[None, None] if window else None
        kinds = decoder.look_up_positions(positions[None], masks.additive(visible)[None, None], recent)
        x = decoder.embed(tokens := torch.tensor([tree.tokens]))
        for block, inputs, state in zip(
            decoder.blocks, decoder.block_inputs(tokens, x, kinds), self.state, strict=True
        ):
            x = block(x, inputs, state, gain)
        return decoder.logits(x)[0]

    def keep(self, tree, path):
        for _, cache in self.kv_caches():
            for entries in (cache.keys, cache.values):
                entries[:, :, self.position :][:, :, : len(path)] = entries[:, :, self.position + torch.tensor(path)]
        super().keep(tree, path)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--max_new_tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()
    terminal.quiet()
    model = load_model(args.checkpoint)
    densify(model.decoder)
    engine, decoding = EagerTrees(model.decoder), Decoding(Sampling(args.temperature))
    engine.draft_cost, engine.drafts = 0.0, model.drafts or DraftTable()
    tokens = calls = 0
    for question in QUESTIONS:
        engine.rewind()
        engine.decode_calls, prompt = 0, model.tokenizer.encode_chat([{"role": "user", "content": question}])
        answer = list(generate(engine, model.tokenizer, prompt, args.max_new_tokens, decoding))
        decoded, loops = engine.position - len(prompt), ends_in_loop(answer)
        print(
            f"{decoded:4} tokens in {engine.decode_calls:3} calls{', looping' if loops else ''}: {question}", flush=True
        )
        if not loops:
            tokens, calls = tokens + decoded, calls + engine.decode_calls
    print(f"{tokens / calls:.2f} tokens a call")


if __name__ == "__main__":
    main()
