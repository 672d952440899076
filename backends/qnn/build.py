"""Walks the traced parts over a quantized decoder, to build the graphs of the stock runner's methods."""

from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram

from backends.qnn.graph import Graph, Tensor
from backends.qnn.trace import trace
from backends.qnn.visitors import VISITORS, Site, Weight
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.layers import Weighted
from runtime.qnn.contract import DECODE, PREFILL


def build_graphs(decoder: Decoder, prefill: int) -> dict[str, Graph]:
    constants: dict[str, Tensor] = {}
    return {method: build_graph(decoder, count, constants) for method, count in ((DECODE, 1), (PREFILL, prefill))}


def build_graph(decoder: Decoder, count: int, constants: dict[str, Tensor]) -> Graph:
    config, traced, graph = decoder.config, trace(decoder, count), Graph()
    heads, dim, past = config.n_kv_heads, config.head_dim, decoder.context - count
    keys = [Tensor(f"keys_{index}", (1, heads, dim, past)) for index in range(config.n_layers)]
    values = [Tensor(f"values_{index}", (1, heads, past, dim)) for index in range(config.n_layers)]
    request = [
        Tensor("tokens", (1, count)),
        Tensor("mask", (1, 1, count, decoder.context)),
        Tensor("positions", (1, count)),
    ]
    graph.inputs = [*request, *keys, *values]

    x, *view = visit(traced.stem, request, graph, decoder, "", constants)
    new_keys, new_values = [], []
    for index, block in enumerate(decoder.layers):
        inputs = [x, keys[index], values[index], *view]
        x, key, value = visit(traced.block, inputs, graph, block, f"layers.{index}.", constants)
        new_keys.append(key)
        new_values.append(value)
    graph.outputs = [*visit(traced.head, [x], graph, decoder, "", constants), *new_keys, *new_values]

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
