"""Beam search on any engine. Texts are ranked by their mean log-probability, as Transformers does by default."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.engines.engine import Engine


def search(engine: Engine, logits: Tensor, width: int, limit: int, vocabulary: int, stops: Sequence[int]) -> list[int]:
    """The best text of at most `limit` tokens, without its stop token. `logits` are those for its first token."""
    step, logits = engine.branch(), logits[None]
    texts: list[list[int]] = [[]]
    totals = torch.zeros(1, device=logits.device)
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, limit + 1):
        scores = (logits[:, :vocabulary].log_softmax(-1) + totals[:, None]).flatten()
        best = scores.topk(min(width * (1 + len(stops)), len(scores)))  # enough, even if every beam stops every way
        running = []
        for rank, (total, index) in enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True)):
            parent, token = divmod(index, vocabulary)
            if token not in stops and length < limit:
                running.append((total, parent, token))
            elif rank < width:
                finished.append((total / length, texts[parent] + [token] * (token not in stops)))
        finished = sorted(finished, reverse=True)[:width]
        if not running or (len(finished) == width and running[0][0] / length <= finished[-1][0]):
            break
        kept, parents, tokens = zip(*running[:width], strict=True)
        texts = [[*texts[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        totals, logits = totals.new_tensor(kept), step(parents, tokens)
    return finished[0][1]
