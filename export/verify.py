"""Runs the compiled program, and compares it with the eager model that was checked."""

from dataclasses import dataclass

from backends.target import Calls
from eval.metrics import divergence
from eval.text import windows
from runtime.engine import EagerEngine, Engine
from runtime.errors import CheckFailed
from runtime.model import Model
from runtime.progress import track

TOLERANCE = 0.02  # mean KL from the eager model, in nats per token, in each part of the run
DECODE_STEPS = 6
STEPS_ALONE = 24  # for a program that has no prefill


@dataclass(frozen=True)
class Verification:
    kl: dict[str, float]
    top1: float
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


def script(model: Model, chunk: int) -> tuple[list[int], dict[str, Calls]]:
    """Two prefill chunks, so that one reads the cache; then decode steps, which read both methods' entries."""
    context = model.decoder.context
    chunk = min(chunk, context // 2)
    steps, read = (min(STEPS_ALONE, context), 0) if chunk == 1 else (min(DECODE_STEPS, chunk), 2 * chunk)
    length = min(read + steps, context)
    calls: dict[str, Calls] = {"the first prefill chunk": [(0, chunk)], "the second prefill chunk": [(chunk, read)]}
    calls = (calls if read else {}) | {"decoding": [(at, at + 1) for at in range(length - steps, length)]}
    return (windows(model.tokenizer, None, length, 1)[0] * length)[:length], calls


def verify(model: Model, compiled: Engine, tokens: list[int], calls: dict[str, Calls]) -> Verification:
    vocabulary = len(model.tokenizer)
    expected = EagerEngine(model.decoder).feed(tokens)[:, :vocabulary].cpu()
    errors: dict[str, list[float]] = {part: [] for part in calls}
    agreed = []
    for part, (start, end) in track((part, span) for part, spans in calls.items() for span in spans):
        compiled.rewind(start)
        logits = compiled.feed(tokens[start:end])
        errors[part] += divergence(expected[start:end], logits[:, :vocabulary]).tolist()
        agreed += (expected[start:end].argmax(-1) == logits.argmax(-1)).tolist()
    return Verification({part: sum(kls) / len(kls) for part, kls in errors.items()}, sum(agreed) / len(agreed))
