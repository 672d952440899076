"""Runs the compiled program, and compares it with the eager model that was checked."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from backends.target import Calls
from eval.metrics import divergence, surprise
from eval.text import windows
from runtime.engine import EagerEngine, Engine
from runtime.errors import CheckFailed
from runtime.model import Model
from runtime.progress import track

TOLERANCE = 0.02  # mean KL from the eager model, in nats per token, in each part of the run
STEPS, STEPS_AFTER_CHUNKS = 24, 6


@dataclass(frozen=True)
class Verification:
    kl: dict[str, float]
    top1: float
    tokens: int
    perplexity: dict[str, float]  # of each model, on those tokens
    tolerance: float = TOLERANCE

    @property
    def failed(self) -> list[str]:
        return [part for part, kl in self.kl.items() if not kl <= self.tolerance]

    def require(self, cause: str | None = None) -> None:
        for part in self.failed:
            raise CheckFailed(
                f"The compiled program does not match the eager model: KL {self.kl[part]:.4f} in {part}, "
                f"where {self.tolerance} is allowed.\n{cause or ''}".strip()
            )


def script(model: Model, chunk: int | None) -> tuple[list[int], dict[str, Calls]]:
    """Prefill calls, so that some read the cache; then decode steps, which read the entries of both kinds of call."""
    context, steps, calls = model.decoder.context, STEPS, dict[str, Calls]()
    if chunk is None:  # every length may differ, and each call gives one row of logits
        edges = [
            edge for edge in accumulate(range(2, 2 + STEPS), initial=0) if edge <= context - min(steps, context // 2)
        ]
        calls, read = {"prefill": list(pairwise(edges))}, edges[-1]
    elif chunk > 1:
        calls = {"the first prefill chunk": [(0, chunk)], "the second prefill chunk": [(chunk, 2 * chunk)]}
        read, steps = 2 * chunk, min(STEPS_AFTER_CHUNKS, chunk)
    else:
        read = 0
    length = min(read + steps, context)
    first = length - steps if chunk and chunk > 1 else read  # two chunks may fill the context
    calls["decoding"] = [(at, at + 1) for at in range(first, length)]
    return (windows(model.tokenizer, None, length + 1, 1)[0] * length)[: length + 1], calls  # and the token after


def verify(
    model: Model, compiled: Engine, tokens: list[int], calls: dict[str, Calls], reference: Model | None = None
) -> Verification:
    """The reference only adds its perplexity on the same tokens."""
    vocabulary, positions, parts, pieces = len(model.tokenizer), list[int](), list[str](), []
    for part, (start, end) in track((part, span) for part, spans in calls.items() for span in spans):
        compiled.rewind(start)
        pieces.append(compiled.feed(tokens[start:end]))
        positions += range(end - len(pieces[-1]), end)
        parts += [part] * len(pieces[-1])
    others = {"eager": model, "float": reference}
    logits = {name: EagerEngine(x.decoder).feed(tokens[:-1])[positions].cpu() for name, x in others.items() if x}
    logits = {name: rows[:, :vocabulary] for name, rows in (logits | {"compiled": torch.cat(pieces)}).items()}
    errors, targets = divergence(logits["eager"], logits["compiled"]), torch.tensor(tokens[1:])[positions]
    return Verification(
        {part: errors[[each == part for each in parts]].mean().item() for part in calls},
        (logits["eager"].argmax(-1) == logits["compiled"].argmax(-1)).float().mean().item(),
        len(positions),
        {name: math.exp(surprise(rows, targets).item() / len(positions)) for name, rows in logits.items()},
    )


def own_noise(model: Model, found: Verification, tokens: list[int], calls: dict[str, Calls]) -> str | None:
    """Says so if the eager model is about as far from itself. Coarse rounding magnifies the order of a sum."""
    own = verify(model, EagerEngine(model.decoder), tokens, calls).kl
    if not all(2 * own[part] >= found.kl[part] for part in found.failed):
        return None
    return (
        f"The eager model differs from itself by {own[found.failed[0]]:.4f} when it reads the text in the same calls, "
        "so its activations are too coarse to prove a match.\n"
        "Quantize the float model with --effort quick or above, whose transforms even them out."
    )
