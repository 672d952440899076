"""Lowers a quantized model to `.pte` files that Qualcomm's stock runner can drive."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from backends.qnn.build import build_graphs, takes_window_mask
from backends.qnn.graph import Graph, fingerprint
from backends.qnn.socs import Soc
from runtime.model import Model
from runtime.qnn.contract import DECODE
from runtime.qnn.process import QnnProcess


@dataclass(frozen=True)
class Program:
    """Everything that goes into a `.pte`. The phone's file and the emulator's are compiled from one of these."""

    graphs: dict[str, Graph]
    constants: dict[str, bool | int | float]

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.graphs)


@dataclass(frozen=True)
class Compiled:
    qnn_version: str
    traffic: dict[str, dict[str, int]]  # for each method, the compiler's estimate of bytes moved in one call


def build_program(model: Model, prefill: int) -> Program:
    decoder, config = model.decoder, model.decoder.config
    graphs = build_graphs(decoder, prefill)
    logits, cache = (tensor.quantization for tensor in graphs[DECODE].outputs[:2])
    assert logits and cache
    special = {"bos_id": model.tokenizer.backend.bos_token_id, "eos_id": next(iter(model.tokenizer.stop_ids), None)}
    constants = {
        "n_layers": config.n_layers,
        "n_kv_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "dim": config.dim,
        "vocab_size": config.vocab_size,
        "max_seq_len": decoder.context,
        "max_context_len": decoder.context,
        "use_kv_cache": True,
        "kv_io_bit_width": cache.bits,
        "logits_scale": float(logits.scales[0]),
        "logits_zero_point": logits.zero,
        **({"sliding_window": config.window} if config.window and takes_window_mask(decoder) else {}),
        **{name: token for name, token in special.items() if token is not None},
    }
    return Program(graphs, {f"get_{name}": value for name, value in constants.items()})


class Compilation:
    """One run of the HTP compiler. It works in a process of its own, so several can run at once."""

    def __init__(self, program: Program, soc: str, path: Path, shared_weights: bool) -> None:
        self.methods, self.process = list(program.graphs), QnnProcess()
        arguments = path.resolve(), program.graphs, program.constants, soc, shared_weights
        self.process.start("backends.qnn.compiler:write_pte", *arguments)

    def wait(self) -> Compiled:
        self.process.result()
        summaries = self.process.output().split("DDR bandwidth summary")[1:]
        traffic = [{key: int(count) for key, count in re.findall(r"(\w+)_bytes=(\d+)", text)} for text in summaries]
        version = self.process.call("backends.qnn.compiler:sdk_version")
        self.process.close()
        return Compiled(version, dict(zip(self.methods, traffic, strict=False)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.close()


def compiled_size(model: Model, prefill: int, soc: Soc) -> int:
    """Bytes of the phone's file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sized.pte"
        with Compilation(build_program(model, prefill), soc.model, path, soc.shares_weights) as compilation:
            compilation.wait()
        return path.stat().st_size
