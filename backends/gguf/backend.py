"""llama.cpp, through a GGUF file: what the catalog knows of it. This imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from backends.catalog import Backend, Scheme, TargetOptions
from runtime.records.program import Program, Rows

if TYPE_CHECKING:
    from backends.target import Target
    from runtime.engines.engine import Engine

FILE = "model.gguf"
GROUP = 32  # weights that share a scale, in Q4_0 and Q8_0

NormalForm = Literal["NFC"]


@dataclass(frozen=True, kw_only=True)
class GgufProgram(Program):
    phone_file: ClassVar[str] = FILE
    host_file: ClassVar[str] = FILE

    architecture: str  # llama.cpp's name for it
    tensor_types: dict[str, int]  # how many matrices have each
    tied: bool  # one tensor is both the embedding and the head
    normal_form: NormalForm | None = None  # which the model's tokenizer gives a text, and llama.cpp's does not

    def rows(self) -> Rows:
        yield "The app must ship", f"llama.cpp, with its {self.architecture} architecture"
        types = ", ".join(f"{count} x {name}" for name, count in self.tensor_types.items())
        yield "Matrices", types + ("; the head is the embedding" if self.tied else "")
        if self.normal_form:
            yield "The app must", f"put text in Unicode's {self.normal_form} form, which llama.cpp does not do"


class Gguf(Backend):
    title = "llama.cpp"
    schemes = Scheme("q4_0", 4, "gguf", group_size=GROUP), Scheme("q8_0", 8, "gguf", group_size=GROUP)
    static_ranges = False
    program = GgufProgram

    def target(self, options: TargetOptions) -> Target:
        from backends.gguf.target import GgufTarget

        return GgufTarget()

    def engine(self, path: Path) -> Engine:
        from backends.gguf.engine import LlamaCppEngine

        return LlamaCppEngine(path)
