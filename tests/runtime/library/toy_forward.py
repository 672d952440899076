"""Writes toy programs in TextLLMRunner's contract with ExecuTorch's own exporter, and their model's greedy tokens."""

import json
import sys
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401 - registers llama::
from torch import nn

VOCABULARY, DIM, CONTEXT, CHUNK = 50, 16, 32, 8
PROMPT = list(range(3, 22))  # two whole chunks, and a part of one


class Toy(nn.Module):
    def __init__(self, every_row):
        super().__init__()
        torch.manual_seed(121)  # one whose greedy tokens are varied, and meet no near tie
        self.every_row = every_row
        self.embedding, self.qkv = nn.Embedding(VOCABULARY, DIM), nn.Linear(DIM, 3 * DIM)
        self.head = nn.Linear(DIM, VOCABULARY, bias=False)
        self.qkv.weight.mul_(4)  # so that the answer depends on the cache
        self.register_buffer("keys", torch.zeros(1, CONTEXT, 1, DIM))
        self.register_buffer("values", torch.zeros(1, CONTEXT, 1, DIM))

    def forward(self, tokens, position):
        start = position[0].item()
        torch._check(start >= 0)
        x = self.embedding(tokens)
        q, k, v = (part.contiguous() for part in self.qkv(x)[:, :, None].chunk(3, -1))
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        x = x + torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)[:, :, 0]
        return self.head(x if self.every_row else x[:, -1])

    def greedy(self):
        """Without a cache or the llama:: kernels. Also returns the least lead of a chosen token over the next."""
        tokens, leads = list(PROMPT), []
        while len(tokens) <= CONTEXT:
            x = self.embedding(torch.tensor([tokens]))
            x = x + nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
            best = self.head(x[0, -1]).topk(2)
            tokens.append(int(best.indices[0]))
            leads.append(float(best.values[0] - best.values[1]))
        return tokens[len(PROMPT) :], min(leads)


def write(path, dynamic, stops):
    """The dynamic file returns logits [1, S, V], and the static one [1, V]."""
    example = torch.zeros(1, 3 if dynamic else 1, dtype=torch.long), torch.zeros(1, dtype=torch.long)
    shapes = ({1: torch.export.Dim("count", max=CHUNK)}, None) if dynamic else None
    constants = {"get_max_seq_len": CHUNK, "get_max_context_len": CONTEXT, "get_eos_ids": stops}
    edge = to_edge_transform_and_lower(
        torch.export.export(Toy(every_row=dynamic), example, dynamic_shapes=shapes),
        partitioner=[XnnpackPartitioner()],
        constant_methods=constants | {"enable_dynamic_shape": dynamic},
    )
    path.write_bytes(edge.to_executorch().buffer)


if __name__ == "__main__":
    with torch.no_grad():
        folder = Path(sys.argv[1])
        tokens, margin = Toy(every_row=True).greedy()
        stops = [VOCABULARY, tokens[4]]
        for name in ("dynamic", "static"):
            write(folder / f"{name}.pte", name == "dynamic", stops)
        expected = {"prompt": PROMPT, "tokens": tokens, "stop": stops[1], "margin": margin}
        (folder / "expected.json").write_text(json.dumps(expected))
