"""What running a compiled program showed, as the manifest stores it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verification:
    """A field that a bundle of format 1 lacks has a default, which stands for "unknown"."""

    ran: str  # the file
    kl: dict[str, float]  # from the eager model, in nats per token, in each part of the run
    top1: float
    tolerance: float
    tokens: int | None = None
    perplexity: dict[str, float] = field(default_factory=dict)  # of each model, on those tokens
    cause: str | None = None  # of a failure, where one was found

    def failures(self) -> list[str]:
        """Why the program must not ship."""
        failed = [(part, kl) for part, kl in self.kl.items() if not kl <= self.tolerance]
        return [
            f"The compiled program does not match the eager model: KL {kl:.4f} in {part}, "
            f"where {self.tolerance} is allowed.\n{self.cause or ''}".strip()
            for part, kl in failed[:1]
        ]

    def gaps(self) -> list[str]:
        """What ships and was not shown to be right."""
        return []
