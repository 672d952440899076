"""Measures how much the model's predictions depend on each linear layer's outputs: their Fisher information.

If a layer's output y [out] is off by a small d, the KL of the model's prediction is about d^T H_out d / 2, where

    H_out = mean over tokens of g g^T  [out, out],    g = the gradient at y, from a random gradient r at the logits

and r has the covariance diag(p) - p p^T, for the model's own prediction p. That makes H_out the Fisher information,
which is the Hessian of the KL itself. It is the output side of the Kronecker factoring in K-FAC (Martens and Grosse,
2015), and `export.solvers.rounding` rounds against it. The first token is left out of the mean, and the largest
gradients are shortened.

K-FAC draws one label from p, and takes the gradient of its cross-entropy. We give every label a random sign instead:

    r = z - p * sum(z),    z = sign * sqrt(p)

The covariance is the same. But no rare draw stands in for many tokens, so the estimate has less noise.

Layers that read the same inputs share one H_out, so that an error in one can be made up for in another. That gains most
in the MLP, where a channel's gate and up projections act on the same product.

The backward pass goes one block at a time. The way up saves each block's inputs to disk; the way down runs each block
again from those, so only one block's activations are ever held. No gradient goes back through a cache that later
layers borrow, so the lender's keys and values count only for what they do in its own layer.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from export.precision import BATCH_TOKENS, batched, fast_layers
from export.solvers.hessians import add_upper_gram, mirrored
from export.transforms import Transformed
from export.workspace.steps import Work
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.layers import SLAB, Linear, Weighted, densify, weighted
from runtime.model.model import fork
from runtime.model.positions import PositionInputs
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

LOGIT_ROWS = 128  # tokens whose logits are held at once, or more where a device's slab holds more
SIGN_PATTERNS = 2**16
WIDEST = 2048  # rows that share one Hessian, whose cost grows as their square
TOKEN_CAP = 5  # no token's squared gradient counts for more than this many times its sample's mean

OutputHessians = dict[str, Tensor]  # of one block, by "TEAM.GROUP"


def backpropagate(
    features: Tensor, head: Tensor, cap: float | None, logit_gradient: Callable[[slice, Tensor], Tensor]
) -> None:
    """Backward from the head's inputs, a few tokens at a time. `logit_gradient` takes them and their probabilities."""
    flat, parts = features.detach().flatten(0, 1).to(head.dtype), []
    count = max(LOGIT_ROWS, SLAB[flat.device.type] // len(head))
    for start in range(0, len(flat), count):
        rows = slice(start, start + count)
        logits = flat[rows] @ head.T
        if cap:
            logits = cap * logits.float().tanh()
        gradient = logit_gradient(rows, logits.softmax(-1, torch.float32))
        if cap:
            gradient *= cap - logits.square() / cap  # the slope of cap * tanh
        parts.append(gradient.to(head.dtype) @ head)
    features.backward(torch.cat(parts).view_as(features).to(features.dtype))


def loss_gradient(decoder: Decoder, x: Tensor, uniforms: Tensor) -> Tensor:
    """g at the end of the stream `x`. Each token's random number in `uniforms` picks its signs."""
    vocabulary, generator = decoder.config.vocab_size, torch.Generator().manual_seed(0)
    signs = (torch.randint(2, (vocabulary + SIGN_PATTERNS,), generator=generator) * 2.0 - 1).to(x.device)
    patterns = signs.unfold(0, vocabulary, 1)  # each is a window of the one sequence

    def logit_gradient(rows: slice, probabilities: Tensor) -> Tensor:
        z = probabilities.sqrt().mul_(patterns[(uniforms.flatten()[rows] * SIGN_PATTERNS).long()])
        return z.addcmul_(probabilities, z.sum(-1, keepdim=True), value=-1)

    with fast_layers(x.device):
        head = decoder.lm_head.matrix()
    with torch.enable_grad():
        features = decoder.norm(x.requires_grad_())
    backpropagate(features, head, decoder.config.logit_cap, logit_gradient)
    assert x.grad is not None
    return x.grad


def teams(block: Block) -> dict[str, list[Linear]]:
    """The layers that share their inputs, and so are rounded as one matrix: each branch's readers, and its writer."""
    found: dict[str, list[Linear]] = {}
    for branch in block.branches:
        found |= {f"{branch.name}.readers": branch.mixer.readers, f"{branch.name}.writer": [branch.mixer.writer]}
    return found


def row_groups(layers: list[Linear]) -> list[list[slice]]:
    """Cuts a team into groups of up to `WIDEST` rows. Each takes the same part of every layer.

    So a channel's gate and up projections stay together, as do a key-value head and its queries.
    """
    heights = [layer.shape[0] for layer in layers]
    count = min(math.ceil(sum(heights) / WIDEST), *heights)
    return [[slice(n * part // count, n * (part + 1) // count) for n in heights] for part in range(count)]


def height(span: slice) -> int:
    return span.stop - span.start


def shortened(gradients: Tensor) -> Tensor:
    """From [samples, length, out], the rows [tokens, out] that count."""
    rows = gradients[:, 1:]  # the first token is an attention sink, with a gradient unlike any other
    energy = torch.linalg.vector_norm(rows, dim=2, keepdim=True, dtype=torch.float32).square()
    caps = TOKEN_CAP * energy.mean(1, keepdim=True) / energy.clamp_min(1e-30)
    return (rows * caps.clamp_max(1).sqrt().to(rows.dtype)).flatten(0, 1)


def backward(
    block: Block, inputs: Tensor, gradient: Tensor, positions: PositionInputs
) -> tuple[OutputHessians, Tensor]:
    """From the gradient at a block's outputs: each group's sum of g g^T, and the gradient at the block's inputs."""
    layers, outputs = list(weighted(block).values()), dict[Weighted, Tensor]()
    count, earlier = max(1, BATCH_TOKENS // inputs.shape[1]), []
    sums: OutputHessians = {}
    with watching({layer: partial(outputs.__setitem__, layer) for layer in layers}):
        for start in range(0, len(inputs), count):
            part = slice(start, start + count)
            x, later = inputs[part], gradient[part]
            with torch.enable_grad(), fast_layers(x.device):
                output = block(x.requires_grad_(), positions.rows(part))
            at_inputs, *at_layers = torch.autograd.grad(output, [x, *map(outputs.pop, layers)], later)
            earlier.append(at_inputs)
            rows = dict(zip(layers, map(shortened, at_layers), strict=True))
            for name, team in teams(block).items():
                for index, spans in enumerate(row_groups(team)):
                    joined = torch.cat([rows[layer][:, span] for layer, span in zip(team, spans, strict=True)], 1)
                    if (key := f"{name}.{index}") not in sums:
                        sums[key] = inputs.new_zeros(joined.shape[1], joined.shape[1])
                    add_upper_gram(sums[key], joined.T.contiguous())
    return {key: mirrored(upper) for key, upper in sums.items()}, torch.cat(earlier)


@collective
def output_hessians(exact: Transformed, samples: Tensor, seed: int, work: Work) -> None:
    """Saves H_out for each block's layers, as the step "hessians-BLOCK". Each rank takes its share of the samples."""
    source, device = exact.source, exact.source.device
    blocks, tokens = list(source.blocks), own_share(samples).to(device)
    waiting = [index for index in range(len(blocks)) if not work.has(f"hessians-{index}")]
    if not waiting:
        return
    with fast_layers(device):
        x, positions = source.enter(tokens)
    # The way up, which the source can take without the transforms. It also fills the caches that layers share.
    if not work.has(f"gradient-{len(waiting)}") or source.config.shares_caches:
        waiting = list(range(len(blocks)))
        for index, block in enumerate(blocks):
            work.save(f"inputs-{index}", x)
            dense = fork(block)
            densify(dense)
            x = batched(dense, x, positions[index])
        uniforms = own_share(torch.rand(samples.shape, generator=torch.Generator().manual_seed(seed))).to(device)
        work.save(f"gradient-{len(blocks)}", exact.rotated(loss_gradient(source, x, uniforms)))
    del x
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
