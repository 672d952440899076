"""Measures how much the model's predictions depend on each linear layer's outputs: their Fisher information.

If a layer's output y [out] is off by a small d, the KL of the model's prediction is about d^T H_out d / 2, where

    H_out = mean over tokens of g g^T  [out, out],    g = the gradient at y of the sum over the text of -log p(label)

and each label is drawn from the model's own prediction p, not taken from the text. That makes H_out the Fisher
information, which is the Hessian of the KL itself. It is the output side of the Kronecker factoring in K-FAC (Martens
and Grosse, 2015), and `export.solvers.rounding` rounds against it. The first token is left out of the mean, and
the largest gradients are shortened.

The backward pass goes one block at a time. The way up saves each block's inputs to disk; the way down runs each block
again from those, so only one block's activations are ever held.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from export.precision import BATCH_TOKENS, batched, fast_layers
from export.transforms import Transformed
from export.workspace.steps import Work
from runtime.decoding.sampling import pick
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.layers import densify, weighted
from runtime.model.model import fork
from runtime.model.positions import PositionInputs
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

LOGIT_ROWS = 128  # tokens whose logits are held at once
WIDEST = 4096  # a layer with more outputs gets only the diagonal, so that the sums never outgrow the block
TOKEN_CAP = 5  # no token's squared gradient counts for more than this many times its sample's mean


def backpropagate(features: Tensor, head: Tensor, logit_gradient: Callable[[slice, Tensor], Tensor]) -> None:
    """Backward from the head's inputs, a few tokens at a time. `logit_gradient` takes them and their probabilities."""
    flat, parts = features.detach().flatten(0, 1).to(head.dtype), []
    for start in range(0, len(flat), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        probabilities = (flat[rows] @ head.T).softmax(-1, torch.float32)
        parts.append(logit_gradient(rows, probabilities).to(head.dtype) @ head)
    features.backward(torch.cat(parts).view_as(features).to(features.dtype))


def loss_gradient(decoder: Decoder, x: Tensor, uniforms: Tensor) -> Tensor:
    """g at the end of the stream `x`. Each token's random number in `uniforms` draws its label."""

    def logit_gradient(rows: slice, probabilities: Tensor) -> Tensor:
        """That of cross-entropy: p, less one at the label."""
        labels = pick(probabilities, uniforms.flatten()[rows])
        probabilities[torch.arange(len(probabilities)), labels] -= 1
        return probabilities

    with fast_layers(x.device):
        head = decoder.lm_head.matrix()
    with torch.enable_grad():
        features = decoder.norm(x.requires_grad_())
    backpropagate(features, head, logit_gradient)
    assert x.grad is not None
    return x.grad


def backward(
    block: Block, inputs: Tensor, gradient: Tensor, positions: PositionInputs
) -> tuple[dict[str, Tensor], Tensor]:
    """From the gradient at a block's outputs: each layer's sum of g g^T, and the gradient at its inputs."""
    widths = {name: layer.shape[0] for name, layer in weighted(block).items()}
    sums = {name: inputs.new_zeros([n, n] if n <= WIDEST else [n]) for name, n in widths.items()}

    def accumulate(name: str, gradients: Tensor) -> None:
        rows = gradients[:, 1:]  # the first token is an attention sink, with a gradient unlike any other
        energy = torch.linalg.vector_norm(rows, dim=2, keepdim=True, dtype=torch.float32).square()
        caps = TOKEN_CAP * energy.mean(1, keepdim=True) / energy.clamp_min(1e-30)
        rows = (rows * caps.clamp_max(1).sqrt().to(rows.dtype)).flatten(0, 1)
        sums[name] += rows.T @ rows if sums[name].ndim == 2 else rows.float().square().sum(0)

    def watch(name: str, output: Tensor) -> None:
        output.register_hook(partial(accumulate, name))

    count, earlier = max(1, BATCH_TOKENS // inputs.shape[1]), []
    with watching({layer: partial(watch, name) for name, layer in weighted(block).items()}):
        for x, later in zip(inputs.split(count), gradient.split(count), strict=True):
            with torch.enable_grad(), fast_layers(x.device):
                output = block(x.requires_grad_(), positions)
            earlier += torch.autograd.grad(output, x, later)
    return sums, torch.cat(earlier)


@collective
def output_hessians(exact: Transformed, samples: Tensor, seed: int, work: Work) -> None:
    """Saves H_out for each block's layers, as the step "hessians-BLOCK". Each rank takes its share of the samples."""
    source, device = exact.source, exact.source.device
    blocks, tokens = list(source.blocks), own_share(samples).to(device)
    with fast_layers(device):
        positions = source.position_inputs(tokens.shape[1])
    waiting = [index for index in range(len(blocks)) if not work.has(f"hessians-{index}")]
    if not waiting:
        return
    if not work.has(f"gradient-{len(waiting)}"):  # the way up, which the source can take without the transforms
        waiting, x = list(range(len(blocks))), source.embed(tokens)
        for index, block in enumerate(blocks):
            work.save(f"inputs-{index}", x)
            dense = fork(block)
            densify(dense)
            x = batched(dense, x, positions[index])
        uniforms = own_share(torch.rand(samples.shape, generator=torch.Generator().manual_seed(seed))).to(device)
        work.save(f"gradient-{len(blocks)}", exact.rotated(loss_gradient(source, x, uniforms)))
    for index in track(reversed(waiting)):
        inputs, gradient = (work.load(name).to(device) for name in (f"inputs-{index}", f"gradient-{index + 1}"))
        sums, gradient = backward(exact.block(index), exact.rotated(inputs), gradient, positions[index])
        work.save(f"gradient-{index}", gradient)
        work.save(
            f"hessians-{index}", {name: collectives.all_reduce(part) / samples.numel() for name, part in sums.items()}
        )
        if work.has(f"hessians-{index}"):  # on every rank
            work.drop(f"inputs-{index}")
            work.drop(f"gradient-{index + 1}")
