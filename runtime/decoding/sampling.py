"""Draws tokens from logits. `runtime/library/sampler.cpp` takes the same steps on a phone, and so draws the same ones.

As in Transformers, the steps are the repetition penalty, the temperature, top-k, and then top-p. Top-p keeps a token
if all likelier ones add up to less than p. That needs no sorting: draw a token, and test it. If it fails, so does
every token that is no likelier, and the next draw is among the rest (rejection sampling, as in FlashInfer).

One row is handled in NumPy: its calls cost less than PyTorch's, and wake no threads to compete with an engine's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runtime.system.errors import Refusal

GOLDEN_RATIO = 2654435761  # of 2^32. As a factor it spreads seeds far apart


def pick(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """One index for each row, given a uniform number for each. Inverting the running sum needs no more than that."""
    totals = probabilities.cumsum(-1)
    targets = uniforms[..., None].to(totals.device) * totals[..., -1:]
    return torch.searchsorted(totals, targets, right=True).squeeze(-1).clamp_max_(totals.shape[-1] - 1)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0: always the likeliest token
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0
    repetition_penalty: float = 1.0  # it divides the logit of each token that the text has, or multiplies one below 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise Refusal("--temperature must be 0, for greedy text, or a finite number above it.")
        if self.top_k is not None and self.top_k < 1:
            raise Refusal("--top_k must be at least 1.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise Refusal("--top_p must be above 0 and at most 1.")
        if not 0 < self.repetition_penalty < math.inf:
            raise Refusal("--repetition_penalty must be a finite number above 0.")


class Sampler:
    """Chooses the tokens of the answer that follows `prompt`."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self.sampling, self.seen = sampling, set(prompt)
        # The turns of a chat share a seed, and must not share their random numbers. This is C++'s std::mt19937.
        self.random = np.random.RandomState((sampling.seed * GOLDEN_RATIO + len(prompt)) % 2**32)

    def choose(self, logits: Tensor) -> int:
        """A token for one row of logits. It then counts as part of the text."""
        sampling = self.sampling
        if not sampling.temperature and sampling.repetition_penalty == 1:
            return int((logits.numpy() if logits.is_cpu else logits).argmax())
        scores = self.penalised(logits.float().numpy(force=True))
        if sampling.temperature:
            tokens, weights = self.candidates(scores)
            token = self.draw(weights) if tokens is None else int(tokens[self.draw(weights)])
        else:
            token = int(scores.argmax())
        self.seen.add(token)
        return token

    def penalised(self, logits: np.ndarray) -> np.ndarray:
        if (penalty := self.sampling.repetition_penalty) == 1:
            return logits
        scores, seen = logits.copy(), [token for token in self.seen if token < len(logits)]
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        return scores

    def candidates(self, scores: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that top-k keeps (None: all), and weights in proportion to their chances."""
        tokens, top_k = None, self.sampling.top_k
        if top_k and top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k])
            scores = scores[tokens]
        return tokens, np.exp((scores - scores.max()) / max(self.sampling.temperature, 1e-20))  # float32's limit

    def draw(self, weights: np.ndarray) -> int:
        """An index, among those that top-p keeps."""
        top_p, totals = self.sampling.top_p or 1, weights.cumsum(dtype=np.float64)
        nucleus, places = top_p * totals[-1], np.arange(len(weights))
        while True:
            uniform = self.random.randint(2**32, dtype=np.uint32) / 2**32
            drawn = places[min(int(totals.searchsorted(uniform * totals[-1], side="right")), len(places) - 1)]
            if top_p == 1:
                return int(drawn)
            places = np.flatnonzero(weights > weights[drawn])
            totals = weights[places].cumsum(dtype=np.float64)
            if not len(places) or totals[-1] < nucleus:
                return int(drawn)


GREEDY = Sampling()
