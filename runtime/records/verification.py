"""What running a compiled program showed, as the manifest stores it."""

import math
from dataclasses import dataclass, field

from runtime.records.program import PHONE_PTE


@dataclass(frozen=True)
class Twin:
    """What `model.pte` was shown to share with `emulator.pte`, which ran in its place."""

    identical: bool  # byte for byte; the weights are then not compared
    contexts: int = 0  # opened with QNN, and found to have the twin's graphs, ports and encodings
    weight_bytes: int = 0  # of the twin's packed weights, all found in those contexts; 0 if they could not be located
    as_compiled: bool = False  # each context has the digest that it had when the compiler returned it


@dataclass(frozen=True)
class ProgramText:
    """How a program's own tokenizer, stop tokens and template compared with those that were checked."""

    texts: int
    mismatches: tuple[str, ...] = ()  # each goes on from "The tokenizer"


@dataclass(frozen=True)
class Verification:
    """A field that a bundle of format 1 lacks has a default, which stands for "unknown"."""

    ran: str  # the file
    kl: dict[str, float]  # from the eager model, in nats per token, in the worst stretch of each part of the run
    top1: float
    tolerance: float
    tokens: int | None = None
    perplexity: dict[str, float] = field(default_factory=dict)  # of each model, on those tokens
    cause: str | None = None  # of a failure, where one was found
    context: int | None = None
    last_position: int | None = None  # that every method reached
    window_edges: list[int] | None = None  # that were tried: each is the first position that cannot see position 0
    wrong_window: str | None = None  # where a call saw further back than the window, or less far
    twin: Twin | None = None
    damage: str | None = None  # why a file could not be run, or is not what it should be
    sha256: dict[str, str] = field(default_factory=dict)  # of each program file as it was verified, by its name
    phone_file: str = PHONE_PTE  # the one that ships
    text: ProgramText | None = None  # where the program holds its own tokenizer
    missing_runtime: str | None = None  # why nothing was run, and what to install

    def mismatches(self) -> list[str]:
        """The parts of the run that are past the tolerance. A KL that is not a number is."""
        return [part for part, kl in self.kl.items() if not kl <= self.tolerance]

    def failures(self) -> list[str]:
        """Why the program must not ship."""
        reasons = [self.damage] if self.damage else []
        for part in self.mismatches()[:1]:
            reasons.append(
                f"The compiled program does not match the eager model: KL {self.kl[part]:.4f} in {part}, "
                f"where {self.tolerance} is allowed.\n{self.cause or ''}".strip()
            )
        return [*reasons, self.wrong_window] if self.wrong_window else reasons

    def gaps(self) -> list[str]:
        """What ships and was not shown to be right."""
        if self.damage:  # the failure says it all
            return []
        if self.missing_runtime:
            return [f"{self.ran} was not run. {self.missing_runtime}. Then export the quantized/ folder again."]
        gaps = [f"The tokenizer in {self.ran} {each}." for each in self.text.mismatches] if self.text else []
        if self.context is None or self.last_position != self.context - 1:
            gaps.append("The program was not run at the end of its context.")
        if self.ran == self.phone_file:
            return gaps
        if self.twin is None:
            gaps.append(f"{self.phone_file} was not looked at: only {self.ran} was run.")
        elif not self.twin.identical:
            if not self.twin.weight_bytes:
                gaps.append(
                    f"The weights in {self.phone_file} were not compared: this QNN stores them in an unknown form."
                )
            if not self.twin.as_compiled:
                gaps.append(f"{self.phone_file} was not compared with the digests of what the compiler returned.")
        return gaps

    def rows(self) -> list[tuple[str, str]]:
        """Labelled lines for a table."""
        where = "on this CPU" if self.ran == self.phone_file else "on the emulator"
        rows = []
        if self.kl:
            worst = max(self.kl.values(), key=lambda kl: math.inf if math.isnan(kl) else kl)
            rows.append(("Ran", f"{self.ran} {where}: KL {worst:.5f} from eager at worst (limit {self.tolerance})"))
            rows.append(("Positions", self.describe_positions()))
        if self.text:
            agreed = f"the same ids and text on {self.text.texts} texts, every stop token, and the template"
            rows.append(("Its tokenizer", "; ".join(self.text.mismatches) or agreed))
        if self.damage or self.ran != self.phone_file:
            rows.append((self.phone_file, self.describe_phone_file()))
        return rows

    def describe_positions(self) -> str:
        if self.last_position is None:
            return "only the first few hundred at most; not the context's end"
        edges = "".join(f", across the window's edge at {edge}" for edge in self.window_edges or [])
        return f"from 0{edges}, and up to {self.last_position}, in a context of {self.context}"

    def describe_phone_file(self) -> str:
        if self.damage:
            return "not shown to be sound"
        if self.twin is None:
            return "not looked at"
        if self.twin.identical:
            return f"byte for byte the same as {self.ran}"
        shared = "graphs, ports, encodings and weights" if self.twin.weight_bytes else "graphs, ports and encodings"
        return f"not run; opened with QNN, it has the {shared} of {self.ran}"
