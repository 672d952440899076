"""Walks the traced parts over a quantized decoder, to build the graphs of the stock runner's methods."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from backends.qnn.graph import Graph, Tensor
from backends.qnn.trace import layer, stem, trace
from backends.qnn.visitors import VISITORS, Site, Weight
from runtime.decoder import Decoder, View
from runtime.errors import Refusal
from runtime.layers import Weighted
from runtime.qnn.contract import DECODE, PREFILL
from runtime.taps import taps


def build_graphs(decoder: Decoder, prefill: int) -> dict[str, Graph]:
    constants: dict[str, Tensor] = {}
    return {method: build_graph(decoder, count, constants) for method, count in ((DECODE, 1), (PREFILL, prefill))}


def takes_window_mask(decoder: Decoder) -> bool:
    """A window that covers the context hides nothing. The stock runner passes one to Gemma all the same."""
    config = decoder.config
    return config.window is not None and (config.window < decoder.context or config.family.out_norms)


def build_graph(decoder: Decoder, count: int, constants: dict[str, Tensor]) -> Graph:
    config, graph = decoder.config, Graph()
    heads, dim, past = config.n_kv_heads, config.head_dim, decoder.context - count
    keys = [Tensor(f"keys_{index}", (1, heads, dim, past)) for index in range(config.n_layers)]
    values = [Tensor(f"values_{index}", (1, heads, past, dim)) for index in range(config.n_layers)]
    tokens, positions = Tensor("tokens", (1, count)), Tensor("positions", (1, count))
    masks = ["mask", "window_mask"] if takes_window_mask(decoder) else ["mask"]
    request = [tokens, *(Tensor(name, (1, 1, count, decoder.context)) for name in masks), positions]
    graph.inputs = [*request, *keys, *values]

    traces: dict[object, ExportedProgram] = {}

    def add(root: nn.Module, prefix: str, function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
        structure = function, tuple(taps(root))
        if structure not in traces:
            kinds = (torch.int32 if tensor in (tokens, positions) else torch.float32 for tensor in inputs)
            examples = [torch.empty(t.shape, dtype=kind, device="meta") for t, kind in zip(inputs, kinds, strict=True)]
            traces[structure] = trace(root, function, examples)
        return visit(traces[structure], inputs, graph, root, prefix, constants)

    ends = copy.copy(decoder)  # the stem and the head, without the blocks' thousands of modules
    ends._modules = {name: module for name, module in decoder.named_children() if name != "layers"}
    x, *parts = add(ends, "", stem, request)
    views = parts[: len(View._fields)], parts[len(View._fields) :]
    new_keys, new_values = [], []
    for index, block in enumerate(decoder.layers):
        x, key, value = add(
            block, f"layers.{index}.", layer, [x, keys[index], values[index], *views[config.windowed[index]]]
        )
        new_keys.append(key)
        new_values.append(value)
    graph.outputs = [*add(ends, "", Decoder.logits, [x]), *new_keys, *new_values]

    graph.prune()
    for op in reversed(graph.ops):  # a tap after a reshape also names the encoding before it
        if op.kind == "Reshape" and op.inputs[0].quantization is None:
            op.inputs[0].quantization = op.output.quantization
        if op.output.quantization is None:
            raise Refusal(f"{op.name} ({op.kind}) has no tap, so its encoding is unknown.")
    return graph


def visit(
    program: ExportedProgram,
    inputs: list[Tensor],
    graph: Graph,
    root: nn.Module,
    prefix: str,
    constants: dict[str, Tensor],
) -> list[Tensor]:
    """Add one traced part to the graph, with the weights and encodings of `root`."""
    signature = program.graph_signature
    paths = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    results: dict[fx.Node, Any] = {}
    arguments = iter(inputs)
    for node in program.graph.nodes:
        if node.op == "placeholder":
            path = paths.get(node.name)
            results[node] = next(arguments) if path is None else weight(root, prefix, path.removeprefix("root."))
        elif node.op == "call_function":
            site = Site(graph, root, prefix, node, constants)
            if node.target not in VISITORS:
                raise Refusal(f"No QNN visitor builds {node.target}, which {site.name} needs.")
            results[node] = VISITORS[node.target](site, *fx.map_arg(node.args, results.__getitem__), **node.kwargs)
    return [results[node] for node in program.graph.output_node().args[0]]


def weight(root: nn.Module, prefix: str, path: str) -> Weight:
    owner, _, attribute = path.rpartition(".")
    module = root.get_submodule(owner)
    quantized = module.quantized if isinstance(module, Weighted) and attribute == "weight" else None
    return Weight(prefix + path, quantized or getattr(module, attribute))
