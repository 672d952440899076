"""The one list of backends, and what each must say of itself without importing torch.

A backend is one folder here, and one line in `BACKENDS`. The list holds names, which are imported when asked for. So
this file depends on no backend, and the runtime can open any bundle through it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, ClassVar

from runtime.records.program import Program
from runtime.system.errors import Refusal

if TYPE_CHECKING:
    from backends.target import Target
    from runtime.engines.engine import Engine
    from runtime.phone.libraries import Libraries

BACKENDS = {
    "qnn": "backends.qnn.backend:Qnn",
    "xnnpack": "backends.xnnpack.backend:Xnnpack",
    "gguf": "backends.gguf.backend:Gguf",
}
DEFAULT_BACKEND = "qnn"
CPU, CPU_BACKEND = "cpu", "xnnpack"  # what --soc_model calls any phone, and what runs there
NPU_REMEDY = "Drop them, or use -qmode 16a4w."


@dataclass(frozen=True)
class Scheme:
    """The first half of `-qmode`: the widths of the weights and of the activations, and so the backend."""

    name: str
    bits: int  # of the decoder's weights
    backend: str | None  # None: weights only, saved as a checkpoint and not lowered
    group_size: int | None = None  # the default
    rare_share: float = 0.0  # of the 8-bit head's rows: those of the rarest tokens, which get 4 bits
    floating: bool = False  # the codes are fp8


@dataclass(frozen=True)
class TargetOptions:
    """The recipe's options that concern the phone and its program. None is the backend's own choice."""

    soc_model: str
    kv_cache: str | None = None
    kv_bits: int | None = None
    prefill_len: int | None = None
    shards: int | None = None
    embedding_group: int | None = None
    further_methods: bool = True
    lookahead: bool = False


@dataclass(frozen=True)
class Chip:
    model: str  # as Android's ro.soc.model gives it
    hardware: tuple[int, ...]  # greater for a newer one. Chips that are equal in this can run one program


class Backend(ABC):
    title: ClassVar[str]  # what messages call it
    schemes: ClassVar[tuple[Scheme, ...]]  # the narrowest first, which is its default
    static_ranges: ClassVar[bool]  # its activations have ranges that calibration fixes; if not, each token's own
    takes_soc: ClassVar[bool] = False  # its program is for one chip
    kv_cache: ClassVar[str | None] = None  # the --kv-cache that describes it, if it offers no choice
    program: ClassVar[type[Program]]  # the record of what it compiled, which is the manifest's `target`
    deploy_flags: ClassVar[str] = ""  # what `runtime.deploy` needs beyond the bundle

    def check(self, options: TargetOptions) -> None:
        """Refuse what it cannot do. Unless it says otherwise, that is every option of the NPU's graphs."""
        if options.kv_bits or options.shards or options.kv_cache not in (None, self.kv_cache):
            raise Refusal(f"--kv-bits, --shards and --kv-cache are for QNN, not {self.title}. {NPU_REMEDY}")
        if not options.further_methods or options.lookahead:
            raise Refusal(f"--no-further-methods and --lookahead are for QNN, not {self.title}. {NPU_REMEDY}")

    def chip(self, name: str) -> Chip:
        """For a backend that `takes_soc`."""
        raise NotImplementedError

    def takes_prefill_len(self, options: TargetOptions) -> bool:
        """Whether it reads a prompt in chunks of one length."""
        return False

    @abstractmethod
    def target(self, options: TargetOptions) -> Target:
        """Itself, set up for one phone."""

    @abstractmethod
    def engine(self, path: Path) -> Engine:
        """Runs a program's `host_file` on this machine."""

    def phone_libraries(self, program: Program, given: Path | None) -> Libraries | None:
        """What must go to a phone beside the program, found where the user says."""
        return None


def find_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise Refusal(f"This release has no backend {name!r}, only {', '.join(BACKENDS)}. Upgrade Halfbyte.")
    return resolve_name(BACKENDS[name])()
