"""Walks the traced parts over a quantized decoder, to build the methods that a stock runner calls."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from backends.qnn import inplace
from backends.qnn.graph import Graph, Tensor
from backends.qnn.trace import layer, stem, trace
from backends.qnn.visitors import VISITORS, Site, Weight
from runtime.decoder import Decoder, View
from runtime.errors import Refusal
from runtime.layers import Weighted
from runtime.taps import taps


class Builder:
    """Adds traced parts to one graph. `constants` is shared by all the graphs of a file."""

    def __init__(self, constants: dict[str, Tensor], by_head: bool = False) -> None:
        self.graph, self.constants, self.by_head = Graph(), constants, by_head
        self.traces: dict[object, ExportedProgram] = {}

    def add(self, root: nn.Module, prefix: str, function: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
        """Add `function(root, *inputs)`, with the weights and encodings of `root`, whose path is `prefix`."""
        structure = function, tuple(taps(root))
        if structure not in self.traces:
            kinds = (getattr(torch, tensor.plain or "float32") for tensor in inputs)
            examples = [torch.empty(t.shape, dtype=kind, device="meta") for t, kind in zip(inputs, kinds, strict=True)]
            self.traces[structure] = trace(root, function, examples, self.by_head)
        program = self.traces[structure]
        paths = {**program.graph_signature.inputs_to_parameters, **program.graph_signature.inputs_to_buffers}
        results: dict[fx.Node, Any] = {}
        arguments = iter(inputs)
        for node in program.graph.nodes:
            if node.op == "placeholder":
                path = paths.get(node.name)
                results[node] = next(arguments) if path is None else weight(root, prefix, path.removeprefix("root."))
            elif node.op == "call_function" and node.target != torch.ops.aten._assert_tensor_metadata.default:
                site = Site(self.graph, root, prefix, node, self.constants)
                if node.target not in VISITORS:
                    raise Refusal(f"No QNN visitor builds {node.target}, which {site.name} needs.")
                results[node] = VISITORS[node.target](site, *fx.map_arg(node.args, results.__getitem__), **node.kwargs)
        return [results[node] for node in program.graph.output_node().args[0]]

    def finish(self, inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
        graph = self.graph
        graph.inputs, graph.outputs = inputs, outputs
        graph.prune()
        for op in reversed(graph.ops):  # a tap after ops that only move data also names the encoding before it
            for tensor in op.inputs if op.kind in ("Reshape", "Concat") else ():
                tensor.quantization = tensor.quantization or op.output.quantization
            if op.output.quantization is None and op.output.plain is None:
                raise Refusal(f"{op.name} ({op.kind}) has no tap, so its encoding is unknown.")
        return graph


def weight(root: nn.Module, prefix: str, path: str) -> Weight:
    owner, _, attribute = path.rpartition(".")
    module = root.get_submodule(owner)
    quantized = module.quantized if isinstance(module, Weighted) and attribute == "weight" else None
    return Weight(prefix + path, quantized or getattr(module, attribute))


def without_blocks(decoder: Decoder) -> Decoder:
    """The stem and the head, without the blocks' thousands of modules."""
    ends = copy.copy(decoder)
    ends._modules = {name: module for name, module in decoder.named_children() if name != "layers"}
    return ends


def layer_views(decoder: Decoder, parts: list[Tensor]) -> list[list[Tensor]]:
    size = len(View._fields)
    return [parts[size:] if windowed else parts[:size] for windowed in decoder.config.windowed]


def takes_window_mask(decoder: Decoder) -> bool:
    """A window that covers the context hides nothing. The stock runner passes one to Gemma all the same."""
    config = decoder.config
    return config.window is not None and (config.window < decoder.context or config.family.out_norms)


def concat_graph(decoder: Decoder, count: int, constants: dict[str, Tensor], by_head: bool) -> Graph:
    """A method of Qualcomm's runner, for `count` new tokens."""
    config, builder, ends = decoder.config, Builder(constants, by_head), without_blocks(decoder)
    heads, dim, past = config.n_kv_heads, config.head_dim, decoder.context - count
    keys = [Tensor(f"keys_{index}", (1, heads, dim, past)) for index in range(config.n_layers)]
    values = [Tensor(f"values_{index}", (1, heads, past, dim)) for index in range(config.n_layers)]
    tokens, positions = (Tensor(name, (1, count), plain="int32") for name in ("tokens", "positions"))
    masks = ["mask", "window_mask"] if takes_window_mask(decoder) else ["mask"]
    request = [tokens, *(Tensor(name, (1, 1, count, decoder.context)) for name in masks), positions]

    x, *parts = builder.add(ends, "", stem, request)
    new_keys, new_values = [], []
    for index, (block, view) in enumerate(zip(decoder.blocks, layer_views(decoder, parts), strict=True)):
        builder.graph.stage = index
        x, key, value = builder.add(block, f"layers.{index}.", layer, [x, keys[index], values[index], *view])
        new_keys.append(key)
        new_values.append(value)
    logits = builder.add(ends, "", Decoder.logits, [x])
    return builder.finish([*request, *keys, *values], [*logits, *new_keys, *new_values])


def inplace_graph(decoder: Decoder, constants: dict[str, Tensor]) -> Graph:
    """The method of `TextLLMRunner`, for one token."""
    builder, ends = Builder(constants), without_blocks(decoder)
    inplace.add_mask_tables(ends)
    cache = inplace.InPlaceCache(decoder.config, decoder.context)
    request = [Tensor("tokens", (1, 1), plain="int64"), Tensor("start", (1,), plain="int64")]
    x, *parts, position = builder.add(ends, "", inplace.own_stem, request)
    for index, (block, view) in enumerate(zip(decoder.blocks, layer_views(decoder, parts), strict=True)):
        builder.graph.stage = index
        (x,) = builder.add(
            inplace.with_cache(block, cache), f"layers.{index}.", inplace.own_layer, [x, position, *view]
        )
    (codes,) = builder.add(ends, "", Decoder.logits, [x])
    return builder.finish(request, [builder.graph.add("Dequantize", "logits", [codes], codes.shape, "float32")])
