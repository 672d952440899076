"""Qualcomm's NPU, the HTP, through QNN: what the catalog knows of it. This imports no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from backends.catalog import Backend, Chip, Scheme, TargetOptions
from backends.qnn.phone_libraries import find_libraries
from backends.qnn.socs import find_soc
from runtime.phone.libraries import Libraries
from runtime.records.program import Program, PteProgram, Rows
from runtime.system.errors import Refusal

if TYPE_CHECKING:
    from backends.target import Target
    from runtime.engines.engine import Engine

EMULATOR_PTE = "emulator.pte"
LOOKAHEAD_FLAGS = "--eval_mode 2 --ngram 3 --window 4 --gcap 4"  # (window + gcap) * (ngram - 1) is the tree's width


@dataclass(frozen=True, kw_only=True)
class QnnProgram(PteProgram):
    host_file: ClassVar[str] = EMULATOR_PTE

    soc: str
    htp: int
    qnn_version: str
    prefill_len: int
    shards: tuple[int, ...] = ()  # the layers in each HTP context
    predicted_bytes: int | None = None
    context_sha256: tuple[str, ...] | None = None  # of each context as the compiler returned it
    traffic: dict[str, dict[str, int]]
    cycles: dict[str, int] | None = None  # of each method, for a SoC whose compiler estimates them
    # For lookahead: what the phone's file calls a method, where the emulator knows it by another name.
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def required_soc(self) -> str:
        return self.soc

    def runtime_needed(self) -> dict[str, str]:
        return super().runtime_needed() | {"qnn": self.qnn_version, "htp": f"v{self.htp}"}

    def speed_estimate(self) -> str | None:
        decode = next(iter(self.traffic.values()), {})
        parts = [f"{decode['read_total'] / 1e6:.1f} MB read"] if "read_total" in decode else []
        parts += [f"{next(iter(self.cycles.values())) / 1e6:.2f} million cycles"] if self.cycles else []
        return f"{' and '.join(parts)} for a token (compiler estimate)" if parts else None

    def traffic_by_method(self) -> dict[str, dict[str, int]]:
        return self.traffic

    def rows(self) -> Rows:
        decode = next(iter(self.traffic.values()), {})
        if {"floor", "read_total"} <= decode.keys():
            read, floor = decode["read_total"] / 1e6, decode["floor"] / 1e6
            yield "Read per token", f"{read:.1f} MB (compiler estimate; the weights and the cache are {floor:.1f})"
        if self.cycles:
            each = ", ".join(f"{method} {count / 1e6:.2f}" for method, count in self.cycles.items())
            yield "Million cycles", f"{each} (compiler estimate)"
        if len(self.shards) > 1:
            yield "Shards", f"{len(self.shards)} HTP contexts, of {', '.join(map(str, self.shards))} layers"
        if self.renamed:
            yield "Lookahead", f"give Qualcomm's runner {LOOKAHEAD_FLAGS}"
        yield "SoC", f"{self.soc} (HTP v{self.htp}); not run on a phone"
        yield "The app must ship", f"QNN runtime {self.qnn_version} or newer, and ExecuTorch {self.executorch_version}"


class Qnn(Backend):
    title = "QNN"
    schemes = Scheme("16a4w", 4, "qnn", rare_share=3 / 8), Scheme("16a8w", 8, "qnn")
    static_ranges = True
    takes_soc = True
    program = QnnProgram
    deploy_flags = "--qnn-libs $QNN_SDK_ROOT"

    def check(self, options: TargetOptions) -> None:
        soc = find_soc(options.soc_model)
        if options.embedding_group:
            raise Refusal("The HTP looks up embedding rows with one scale each. Drop the group, as in -E 8,0.")
        if options.kv_bits == 16 and not soc.has_wide_matmul:
            raise Refusal(f"{soc.model} cannot multiply 16 by 16 bits, which takes HTP v73. Use --kv-bits 8.")

    def chip(self, name: str) -> Chip:
        soc = find_soc(name)
        return Chip(soc.model, (soc.htp, soc.vtcm_megabytes))

    def takes_prefill_len(self, options: TargetOptions) -> bool:
        return options.kv_cache != "inplace"

    def target(self, options: TargetOptions) -> Target:
        from backends.qnn.target import QnnTarget

        soc, inplace = find_soc(options.soc_model), options.kv_cache == "inplace"
        sizes = options.prefill_len, options.shards, options.kv_bits
        return QnnTarget(soc, inplace, *sizes, options.further_methods, options.lookahead)

    def engine(self, path: Path) -> Engine:
        from backends.qnn.host.engine import QnnEngine
        from backends.qnn.host.further import Twins

        return QnnEngine(path, Twins.of_bundle(path.parent))

    def phone_libraries(self, program: Program, given: Path | None) -> Libraries:
        assert isinstance(program, QnnProgram)
        if given is None:
            raise Refusal(f"A QNN bundle needs --qnn-libs: QNN SDK {program.qnn_version} or newer, or its .aar.")
        return find_libraries(given, program.htp, program.qnn_version)
