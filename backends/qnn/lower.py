"""Turns a quantized model into a program, and has the HTP compiler make a `.pte` of it."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from backends.graph import Graph, Tensor
from backends.qnn.build import concat_graph, inplace_graph, takes_window_mask
from backends.qnn.program import Program
from backends.target import text_runner_constants
from runtime.forward import FORWARD
from runtime.model import Model
from runtime.qnn.contract import DECODE, PREFILL
from runtime.qnn.process import QnnProcess

# With all heads at once, more scores than this no longer fit the HTP's own memory, and the compiler spills them.
BATCHED_SCORES = 640 * 1024


@dataclass(frozen=True)
class Compiled:
    qnn_version: str
    traffic: dict[str, dict[str, int]]  # for each method, the compiler's estimate of bytes moved in one call


def build_program(model: Model, prefill: int, shards: list[range] | None = None) -> Program:
    """For Qualcomm's runner, or, with a prefill of 1, for `TextLLMRunner`."""
    decoder, config = model.decoder, model.decoder.config
    shards, shared = shards or [range(config.n_layers)], dict[str, Tensor]()
    if prefill == 1:
        return Program({FORWARD: inplace_graph(decoder, shared)}, text_runner_constants(model, False), shards, True)
    by_head = config.n_heads * prefill * decoder.context > BATCHED_SCORES
    graphs = {DECODE: concat_graph(decoder, 1, shared, False), PREFILL: concat_graph(decoder, prefill, shared, by_head)}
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
        **({"eos_ids": list(model.tokenizer.stop_ids)} if model.tokenizer.stop_ids else {}),
        **{name: token for name, token in special.items() if token is not None},
    }
    return Program(graphs, {f"get_{name}": value for name, value in constants.items()}, shards)


def floor(graph: Graph) -> int:
    """Bytes that any schedule must read in one call: the weights that are multiplied, and the cache."""
    weights = [op.inputs[1] for op in graph.ops if op.kind == "Conv2d"]
    caches = [tensor for tensor in [*graph.inputs, *graph.buffers] if re.search("keys|values", tensor.name)]
    return sum(tensor.bytes for tensor in weights + caches)


class Compiler:
    """The HTP compiler, in a process of its own. It loads while the caller builds a program."""

    def __init__(self) -> None:
        self.process = QnnProcess()
        self.process.start("backends.qnn.compiler:sdk_version")

    def start(self, program: Program, soc: str, path: Path, shared_weights: bool = False) -> Self:
        self.version: str = self.process.result()
        self.floors = {method: floor(graph) for method, graph in program.graphs.items()}
        self.process.start("backends.qnn.compiler:write_pte", path.resolve(), program, soc, shared_weights)
        return self

    def wait(self) -> Compiled:
        self.process.result()
        methods, traffic = list(self.floors), {method: Counter(floor=size) for method, size in self.floors.items()}
        for index, text in enumerate(self.process.output().split("DDR bandwidth summary")[1:]):  # shard by shard
            counts = {key: int(count) for key, count in re.findall(r"(\w+)_bytes=(\d+)", text)}
            traffic[methods[index % len(methods)]].update(counts)
        self.process.close()
        return Compiled(self.version, {method: dict(counts) for method, counts in traffic.items()})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.close()


def compile_program(program: Program, soc: str, path: Path, shared_weights: bool = False) -> Compiled:
    with Compiler() as compiler:
        return compiler.start(program, soc, path, shared_weights).wait()
