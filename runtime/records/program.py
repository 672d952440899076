"""What a backend says of the program that it compiled. Each backend adds its own facts in a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

Rows = Iterator[tuple[str, str]]  # of a table: a label and a value

PHONE_PTE = "model.pte"


@dataclass(frozen=True, kw_only=True)
class Program(ABC):
    phone_file: ClassVar[str]  # the name of the file that ships
    host_file: ClassVar[str]  # of the one that this machine runs: the same, or a twin with the same ops

    backend: str
    longest_prompt: int
    ops_sha256: str  # of every op, shape, encoding and weight
    file_sha256: str | None = None  # of the phone's file, as it was written

    @property
    def required_soc(self) -> str | None:
        """None for a program that runs on any phone."""
        return None

    @property
    def keeps_its_cache(self) -> bool:
        """If not, the runner passes the cache in and out."""
        return True

    @abstractmethod
    def rows(self) -> Rows:
        """What the phone and the app need."""

    def runtime_needed(self) -> dict[str, str]:
        """The least version of each part that an app must ship."""
        return {}

    def speed_estimate(self) -> str | None:
        """What its compiler says that a token costs, if it does."""
        return None

    def traffic_by_method(self) -> dict[str, dict[str, int]]:
        """The compiler's estimate of the bytes that one call moves, if it gives one."""
        return {}


@dataclass(frozen=True, kw_only=True)
class PteProgram(Program):
    """One that ExecuTorch runs. `runtime.inspect` lists its methods, and `runtime.deploy` can run it on a phone."""

    phone_file: ClassVar[str] = PHONE_PTE
    host_file: ClassVar[str] = PHONE_PTE

    executorch_version: str
    kv_cache: Literal["concat", "inplace"] = "concat"

    @property
    def keeps_its_cache(self) -> bool:
        return self.kv_cache == "inplace"

    def runtime_needed(self) -> dict[str, str]:
        return {"executorch": self.executorch_version}
