"""Turns a quantized model into a program, and has the HTP compiler make a `.pte` of it."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from backends.ir.graph import Graph, Tensor
from backends.lookup import Table
from backends.qnn.build import concat_graph, inplace_graph, suits_stock_runner, takes_window_mask
from backends.qnn.contract import COUNT, DECODE, FURTHER_SHAPES, PREFILL, STATE_ZEROS, Shape
from backends.qnn.host.process import QnnProcess
from backends.qnn.methods import Methods
from backends.runners import Constant, text_runner_constants
from runtime.engines.pte.text_runner import DRAFT_TABLE, FORWARD
from runtime.model.model import Model
from runtime.system.heap import page_out

LARGE = 2**22
POSITIONAL_PORTS = ("positions", "start", "mask", "window_mask", COUNT)


@dataclass(frozen=True)
class Compiled:
    qnn_version: str
    traffic: dict[str, dict[str, int]]  # for each method, the compiler's estimate of bytes moved in one call
    cycles: dict[str, int]  # likewise, of the cycles that it takes; empty for most SoCs
    digests: list[str]  # the SHA-256 of each context, as the compiler returned it


def build_program(
    model: Model,
    prefill: int,
    shards: list[range] | None = None,
    context: int | None = None,
    further: Sequence[Shape] = (),
) -> Methods:
    """For Qualcomm's runner, or, with a prefill of 1, for `TextLLMRunner`. The context is at most the decoder's."""
    decoder, config, context = model.decoder, model.decoder.config, context or model.decoder.context
    shards, shared = shards or [range(config.n_layers)], dict[str, Tensor]()
    if prefill == 1:
        graph = inplace_graph(decoder, context, shared)
        return Methods({FORWARD: graph}, text_runner_constants(model, context, dynamic=False), shards, planned=True)
    attentions = [attention.config for attention in decoder.cache_owners]
    widths = {DECODE: 1, PREFILL: prefill}
    graphs = {method: concat_graph(decoder, count, context, shared) for method, count in widths.items()}
    graphs |= {shape.method: concat_graph(decoder, *shape, shared) for shape in further}
    logits, cache = (tensor.quantization for tensor in graphs[DECODE].outputs[:2])
    assert logits and cache
    special = {"bos_id": model.tokenizer.backend.bos_token_id, "eos_id": next(iter(model.tokenizer.stop_ids), None)}
    constants = {
        "n_layers": len(attentions),
        "n_kv_heads": attentions[0].n_kv_heads,
        "head_dim": attentions[0].head_dim,
        "dim": config.dim,
        "vocab_size": config.vocab_size,
        "max_seq_len": context,
        "max_context_len": context,
        "use_kv_cache": True,
        "kv_io_bit_width": cache.bits,
        "logits_scale": float(logits.scales[0]),
        "logits_zero_point": logits.zero,
        **({"sliding_window": config.window} if config.window and takes_window_mask(decoder) else {}),
        **({"eos_ids": list(model.tokenizer.stop_ids)} if model.tokenizer.stop_ids else {}),
        **{name: token for name, token in special.items() if token is not None},
    }
    getters: dict[str, Constant] = {f"get_{name}": value for name, value in constants.items()}
    if count := len(decoder.recurrent_parts):
        states = graphs[DECODE].inputs[-count:]
        getters[STATE_ZEROS] = [state.quantization.zero if state.quantization else 0 for state in states]
    if not suits_stock_runner(decoder):
        del getters["get_n_layers"]  # without it, Qualcomm's runner stops at once, and does not write nonsense
    if further:
        getters[FURTHER_SHAPES] = [size for shape in further for size in shape]
        getters |= {DRAFT_TABLE: model.drafts.rows} if model.drafts else {}
    rows = decoder.layer_inputs and decoder.layer_inputs.table.quantized
    return Methods(graphs, getters, shards, further=tuple(further), table=Table.of(rows) if rows else None)


def floor(graph: Graph) -> int:
    """Bytes that any schedule must read in one call: the weights that are multiplied, and the cache."""
    weights = [x for op in graph.ops for x in op.inputs[1:2] if x.quantization and x.quantization.axis is not None]
    caches = [tensor for tensor in [*graph.inputs, *graph.buffers] if re.search("keys|values", tensor.name)]
    return sum(tensor.bytes for tensor in weights + caches)


def shard(graph: Graph, stages: range) -> Graph:
    """The ops of these layers. Each shard looks up the rotary rows and makes the masks that it needs.

    Given those rows as inputs, a shard of Gemma 3 rotated some queries and keys wrongly on the emulator of QNN 2.53.
    """
    positional = {port for port in graph.inputs if port.name in POSITIONAL_PORTS}
    for op in graph.ops:
        if all(tensor in positional or tensor.data is not None for tensor in op.inputs):
            positional.add(op.output)
    ops = [replace(op, stage=stages.start) if op.output in positional else op for op in graph.ops]
    part = replace(graph, ops=ops).part(stages)
    part.outputs = [port for port in part.outputs if port not in positional or port in graph.outputs]
    part.prune()
    read = {tensor for op in part.ops for tensor in op.inputs}
    part.inputs = [port for port in part.inputs if port in read]
    return part


class Compiler(QnnProcess):
    """The HTP compiler, in a process of its own. It loads while the caller builds a program."""

    def __init__(self) -> None:
        super().__init__()
        self.start("backends.qnn.compiler:sdk_version")

    @cached_property
    def version(self) -> str:
        return self.result()

    def compile(self, program: Methods, soc: str, path: Path, shared_weights: bool = False) -> Compiled:
        """One context at a time, which bounds the memory. With shared weights, a shard's methods are one context."""
        version, methods = self.version, list(program.graphs)
        traffic = {method: Counter(floor=floor(graph)) for method, graph in program.graphs.items()}
        calls: dict[str, list[tuple[Graph, Path]]] = {method: [] for method in methods}
        digests, cycles = [], Counter[str]()
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".contexts-") as folder:
            for stages, together in product(program.shards, [methods] if shared_weights else [[m] for m in methods]):
                parts = {method: shard(program.graphs[method], stages) for method in together}
                context, seen = Path(folder) / f"{together[0]}-{stages.start}", len(self.output())
                self.start("backends.qnn.compiler:compile_context", context, parts, soc, shared_weights)
                for data in (tensor.data for op in parts[together[0]].ops for tensor in op.inputs):
                    if data is not None and data.nbytes >= LARGE:  # the child has its own copy now
                        page_out(data.ctypes.data, data.nbytes)
                digest, estimates = self.result()
                digests.append(digest)
                cycles.update(estimates)
                self.call("runtime.system.heap:release_freed_memory")
                for method, summary in zip(
                    parts, self.output()[seen:].split("DDR bandwidth summary")[1:], strict=False
                ):
                    traffic[method].update({key: int(n) for key, n in re.findall(r"(\w+)_bytes=(\d+)", summary)})
                for method, part in parts.items():
                    calls[method].append((part.hollow(), context))
            hollow = replace(program, graphs={method: graph.hollow() for method, graph in program.graphs.items()})
            self.call("backends.qnn.compiler:write_pte", path.resolve(), hollow, calls, soc, shared_weights)
        return Compiled(version, {method: dict(counts) for method, counts in traffic.items()}, dict(cycles), digests)


def compile_program(program: Methods, soc: str, path: Path, shared_weights: bool = False) -> Compiled:
    with Compiler() as compiler:
        return compiler.compile(program, soc, path, shared_weights)
