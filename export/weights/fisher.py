"""Measures how much the model's predictions depend on each layer's outputs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from export.precision import BATCH_TOKENS, batched, fast_layers
from export.transforms import Transformed
from export.workspace.steps import Work
from runtime.decoding.sampling import pick
from runtime.model.decoder import Block, Decoder, View
from runtime.model.hooks import watching
from runtime.model.layers import densify, weighted
from runtime.model.model import fork
from runtime.system import ranks
from runtime.system.progress import track

LOGIT_ROWS = 128
WIDEST = 4096
TOKEN_CAP = 5  # no token's squared gradient counts for more than this many times its sample's mean


def backpropagate(features: Tensor, head: Tensor, slope: Callable[[slice, Tensor], Tensor]) -> None:
    """Backward from a loss whose gradient at the logits is `slope(rows, probabilities)`, a few rows at a time."""
    flat, parts = features.detach().flatten(0, 1).to(head.dtype), []
    for start in range(0, len(flat), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        parts.append(slope(rows, (flat[rows] @ head.T).softmax(-1, torch.float32)).to(head.dtype) @ head)
    features.backward(torch.cat(parts).view_as(features).to(features.dtype))


def loss_gradient(decoder: Decoder, x: Tensor, chances: Tensor) -> Tensor:
    """At the end of the stream, for labels that are drawn from the model's own predictions."""

    def slope(rows: slice, probabilities: Tensor) -> Tensor:
        probabilities[torch.arange(len(probabilities)), pick(probabilities, chances.flatten()[rows])] -= 1
        return probabilities

    with fast_layers(x.device):
        head = decoder.lm_head.matrix()
    with torch.enable_grad():
        features = decoder.norm(x.requires_grad_())
    backpropagate(features, head, slope)
    assert x.grad is not None
    return x.grad


def backward(block: Block, inputs: Tensor, gradient: Tensor, view: View) -> tuple[dict[str, Tensor], Tensor]:
    """Sums over tokens of each linear's output gradient times itself, and the gradient at the block's inputs.

    A layer wider than WIDEST gets only the diagonal, so that the sums never outgrow the block.
    """
    widths = {name: layer.shape[0] for name, layer in weighted(block).items()}
    sums = {name: inputs.new_zeros([n, n] if n <= WIDEST else [n]) for name, n in widths.items()}

    def record(name: str, slope: Tensor) -> None:
        rows = slope[:, 1:]  # the first token is an attention sink, with a gradient unlike any other
        energy = torch.linalg.vector_norm(rows, dim=2, keepdim=True, dtype=torch.float32).square()
        caps = TOKEN_CAP * energy.mean(1, keepdim=True) / energy.clamp_min(1e-30)
        rows = (rows * caps.clamp_max(1).sqrt().to(rows.dtype)).flatten(0, 1)
        sums[name] += rows.T @ rows if sums[name].ndim == 2 else rows.float().square().sum(0)

    def watch(name: str, output: Tensor) -> None:
        output.register_hook(partial(record, name))

    count, earlier = max(1, BATCH_TOKENS // inputs.shape[1]), []
    with watching({layer: partial(watch, name) for name, layer in weighted(block).items()}):
        for x, slope in zip(inputs.split(count), gradient.split(count), strict=True):
            with torch.enable_grad(), fast_layers(x.device):
                output = block(x.requires_grad_(), view)
            earlier += torch.autograd.grad(output, x, slope)
    return sums, torch.cat(earlier)


def output_hessians(exact: Transformed, samples: Tensor, seed: int, work: Work) -> None:
    """Saves, as "hessians-BLOCK", the Fisher information per token of each of that block's linears' outputs."""
    source, device = exact.source, exact.source.device
    blocks, tokens = list(source.blocks), ranks.mine(samples).to(device)
    with fast_layers(device):
        views = source.views(tokens.shape[1])
    if not (waiting := [index for index in range(len(blocks)) if not work.has(f"hessians-{index}")]):
        return
    if not work.has(f"gradient-{len(waiting)}"):  # the way up keeps each block's inputs
        waiting, x = list(range(len(blocks))), source.embed(tokens)
        for index, block in enumerate(blocks):
            work.save(f"inputs-{index}", x)
            densify(block := fork(block))
            x = batched(block, x, views[index])
        chances = ranks.mine(torch.rand(samples.shape, generator=torch.Generator().manual_seed(seed))).to(device)
        work.save(f"gradient-{len(blocks)}", exact.rotated(loss_gradient(source, x, chances)))
    for index in track(reversed(waiting)):
        inputs, gradient = (work.load(name).to(device) for name in (f"inputs-{index}", f"gradient-{index + 1}"))
        sums, gradient = backward(exact.block(index), exact.rotated(inputs), gradient, views[index])
        work.save(f"gradient-{index}", gradient)
        work.save(f"hessians-{index}", {name: ranks.total(part) / samples.numel() for name, part in sums.items()})
        if work.has(f"hessians-{index}"):
            work.drop(f"inputs-{index}")
            work.drop(f"gradient-{index + 1}")
