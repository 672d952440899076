"""Walks the traced parts over a quantized decoder, to build the methods that a stock runner calls."""

from backends.ir.builder import Builder, layer_views
from backends.ir.graph import Graph, Tensor
from backends.ir.trace import replaced, without_blocks
from backends.qnn import inplace
from backends.qnn.parts import ByHead, layer, stem
from backends.qnn.visitors import TILE, VISITORS
from runtime.model.decoder import Decoder
from runtime.system.errors import Refusal

# Taken one at a time, narrower heads get wrong scores from QNN 2.53 past the first tile of tokens.
NARROWEST_LONE_HEAD = 64
NARROW_SCORES = 2**22  # the largest batch of narrow heads that was seen to be right; twice this was wrong


def finish(graph: Graph, inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    graph.inputs, graph.outputs = inputs, outputs
    graph.prune()
    for op in reversed(graph.ops):  # a tap after ops that only move data also names the encoding before it
        for tensor in op.inputs if op.kind in ("Reshape", "Concat") else ():
            tensor.quantization = tensor.quantization or op.output.quantization
        if op.output.quantization is None and op.output.plain is None:
            raise Refusal(f"{op.name} ({op.kind}) has no tap, so its encoding is unknown.")
    return graph


def takes_window_mask(decoder: Decoder) -> bool:
    """A window that covers the context hides nothing. The stock runner passes one to Gemma all the same."""
    config = decoder.config
    return config.window is not None and (config.window < decoder.context or config.family.out_norms)


def concat_graph(decoder: Decoder, count: int, constants: dict[str, Tensor], by_head: bool) -> Graph:
    """A method of Qualcomm's runner, for `count` new tokens."""
    config, builder, ends = decoder.config, Builder(VISITORS, constants), without_blocks(decoder)
    if config.head_dim < NARROWEST_LONE_HEAD and count > TILE:
        by_head = False
        if config.n_heads * count * decoder.context > NARROW_SCORES:
            raise Refusal(
                f"At this context, QNN gets heads of {config.head_dim} channels wrong in calls of {count} tokens. "
                f"Give --prefill_len {TILE}."
            )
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
        root = replaced(block, "self_attn.attend", ByHead(block.self_attn.attend)) if by_head else block
        x, key, value = builder.add(root, f"layers.{index}.", layer, [x, keys[index], values[index], *view])
        new_keys.append(key)
        new_values.append(value)
    logits = builder.add(ends, "", Decoder.logits, [x])
    return finish(builder.graph, [*request, *keys, *values], [*logits, *new_keys, *new_values])


def inplace_graph(decoder: Decoder, constants: dict[str, Tensor]) -> Graph:
    """The method of `TextLLMRunner`, for one token."""
    builder, ends = Builder(VISITORS, constants), without_blocks(decoder)
    inplace.add_mask_tables(ends)
    cache = inplace.InPlaceCache(decoder.config, decoder.context)
    request = [Tensor("tokens", (1, 1), plain="int64"), Tensor("start", (1,), plain="int64")]
    x, *parts, position = builder.add(ends, "", inplace.own_stem, request)
    for index, (block, view) in enumerate(zip(decoder.blocks, layer_views(decoder, parts), strict=True)):
        builder.graph.stage = index
        (x,) = builder.add(replaced(block, "cache", cache), f"layers.{index}.", inplace.own_layer, [x, position, *view])
    (codes,) = builder.add(ends, "", Decoder.logits, [x])
    return finish(builder.graph, request, [builder.graph.add("Dequantize", "logits", [codes], codes.shape, "float32")])
