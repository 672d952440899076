"""A bundle's `manifest.json`, as a record. docs/bundle.md describes the keys."""

from dataclasses import dataclass, field
from typing import Any

from runtime.records.history import History
from runtime.records.phone_text import PhoneText
from runtime.records.program import Program, Rows
from runtime.records.scores import Check
from runtime.records.verification import Verification


@dataclass(frozen=True)
class File:
    bytes: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    source: str  # the name of what was given as --model
    recipe: dict[str, Any]  # the options that took effect
    context: int
    can_chat: bool | None = None
    stop_tokens: tuple[int, ...]
    solved: History
    weights: int | None = None  # how many
    bits_per_weight: float
    cache_bits: int | None
    max_kl: float
    max_task_drop: float | None = None
    check: Check | None = None
    target: Program | None = None
    phone_text: PhoneText | None = None  # with a program; the file has its keys among those of `target`
    verification: Verification | None = None
    failure: str | None = None  # one that no figure above shows, such as a crash of the compiler
    seconds: dict[str, float] = field(default_factory=dict)
    files: dict[str, File]  # all but the manifest itself

    @property
    def phone_file(self) -> File | None:
        """None if the bundle has no program."""
        return self.files.get(self.target.phone_file) if self.target else None

    def phone_rows(self) -> Rows:
        """What the phone and the app need."""
        if self.target:
            yield "Longest prompt", f"{self.target.longest_prompt} tokens"
            yield from self.target.rows()
        if self.target and self.phone_text:
            yield from self.phone_text.rows(text_runner=self.target.keeps_its_cache)
