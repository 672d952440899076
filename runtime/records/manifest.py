"""A bundle's `manifest.json`, as a record. docs/bundle.md describes the keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime.records.history import History
from runtime.records.phone_text import PhoneText
from runtime.records.scores import Check
from runtime.records.verification import Verification

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class Compiled(PhoneText):
    """What every backend says of its program."""

    executorch_version: str
    kv_cache: Literal["concat", "inplace"] = "concat"
    longest_prompt: int
    ops_sha256: str
    pte_sha256: str | None = None  # of model.pte, as it was written

    def app_rows(self, needed: str) -> Rows:
        yield "Longest prompt", f"{self.longest_prompt} tokens"
        yield "The app must ship", f"{needed}, and ExecuTorch {self.executorch_version}"
        yield from self.rows(text_runner=self.kv_cache == "inplace")


@dataclass(frozen=True, kw_only=True)
class XnnpackProgram(Compiled):
    backend: Literal["xnnpack"]

    def phone_rows(self) -> Rows:
        return self.app_rows("XNNPACK and the LLM kernels")


@dataclass(frozen=True, kw_only=True)
class QnnProgram(Compiled):
    backend: Literal["qnn"]
    soc: str
    htp: int
    qnn_version: str
    prefill_len: int
    shards: tuple[int, ...] = ()  # the layers in each HTP context
    predicted_bytes: int | None = None
    context_sha256: tuple[str, ...] | None = None  # of each context as the compiler returned it
    traffic: dict[str, dict[str, int]]  # for each method, the compiler's estimate of the bytes moved in one call

    def phone_rows(self) -> Rows:
        decode = next(iter(self.traffic.values()), {})
        if {"floor", "read_total"} <= decode.keys():
            read, floor = decode["read_total"] / 1e6, decode["floor"] / 1e6
            yield "Read per token", f"{read:.1f} MB (compiler estimate; the weights and the cache are {floor:.1f})"
        if len(self.shards) > 1:
            yield "Shards", f"{len(self.shards)} HTP contexts, of {', '.join(map(str, self.shards))} layers"
        yield "SoC", f"{self.soc} (HTP v{self.htp}); not run on a phone"
        yield from self.app_rows(f"QNN runtime {self.qnn_version} or newer")


Program = QnnProgram | XnnpackProgram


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
    check: Check | None = None
    target: Program | None = None
    verification: Verification | None = None
    failure: str | None = None  # one that no figure above shows, such as a crash of the compiler
    seconds: dict[str, float] = field(default_factory=dict)
    files: dict[str, File]  # all but the manifest itself
