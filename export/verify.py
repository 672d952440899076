"""Runs the compiled program, and compares it with the eager model that was checked."""

from dataclasses import dataclass

import torch

from eval.metrics import divergence
from eval.text import windows
from runtime.engine import EagerEngine, Engine
from runtime.errors import CheckFailed
from runtime.model import Model
from runtime.progress import track

TOLERANCE = 0.02  # mean KL from the eager model, in nats per token, in each part of the run
DECODE_STEPS = 6


@dataclass(frozen=True)
class Verification:
    kl: dict[str, float]
    top1: float
    tolerance: float = TOLERANCE

    def require(self) -> None:
        for part, kl in self.kl.items():
            if not kl <= self.tolerance:
                raise CheckFailed(
                    f"The compiled program does not match the eager model: KL {kl:.4f} in {part}, "
                    f"where {self.tolerance} is allowed. Try --kv-bits 16, or another QNN SDK."
                )


def verify(model: Model, compiled: Engine, chunk: int) -> Verification:
    """Two prefill chunks, so that one reads the cache; then decode steps, which read both methods' entries."""
    steps = min(DECODE_STEPS, chunk)
    length = min(2 * chunk + steps, compiled.context)
    tokens = (windows(model.tokenizer, None, length, 1)[0] * length)[:length]
    vocabulary = len(model.tokenizer)
    eager = EagerEngine(model.decoder)
    expected = torch.cat([eager.feed(piece) for piece in (tokens[:chunk], tokens[chunk:])])[:, :vocabulary].cpu()

    calls = [("the first prefill chunk", 0, chunk), ("the second prefill chunk", chunk, 2 * chunk)]
    calls += [("decoding", position, position + 1) for position in range(length - steps, length)]
    errors: dict[str, list[float]] = {}
    agreed = []
    for part, start, end in track(calls):
        compiled.rewind(start)
        logits = compiled.feed(tokens[start:end])
        errors.setdefault(part, []).extend(divergence(expected[start:end], logits[:, :vocabulary]).tolist())
        agreed += (expected[start:end].argmax(-1) == logits.argmax(-1)).tolist()
    return Verification({part: sum(kls) / len(kls) for part, kls in errors.items()}, sum(agreed) / len(agreed))
