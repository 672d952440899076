"""AutoRound: signed gradient descent on the rounding and the clipping of one decoder block's weights.

Objective. Bring the quantized block's outputs y close to the float model's, y*:

    minimise    the sum over tokens of |y - y*|^2 / |y*|^2

    weight = (round(w / (scale * stretch) + nudge + zero point) - zero point) * scale * stretch

    w        [out, groups, group size]  the unrounded weights; fixed
    nudge    [out, groups, group size]  from -0.5 to 0.5: decides whether a weight rounds up or down; trained
    stretch  [out, groups]              from 0.5 to 1.5: a factor on the scale, which decides what is clipped; trained

The next norm divides each token by its length, and so does this loss; otherwise the attention sink would be all of it.
Each step moves every parameter by the learning rate, against the sign of its gradient. The rate falls linearly to zero,
so at the default of 1 / iterations a parameter can just reach its bound.

The `auto-round` package is not used, because it gives symmetric weights scales of either sign, which the HTP cannot
store.

Paper: Cheng et al., "Optimize Weight Rounding via Signed Gradient Descent for the Quantization of LLMs" (2023).
"""

import torch
from torch import Tensor

from export.precision import fast_dtype, fast_layers
from export.recipe.settings import AutoRoundOptions
from export.solvers.trainable import UNDER_HALF, Trainable, attach
from runtime.model.block import Block
from runtime.model.layers import Weighted
from runtime.model.positions import PositionInputs
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.shares import within_own_share

BATCH = 4  # samples in a step
NUDGE_BOUNDS = -0.5, 0.5
STRETCH_BOUNDS = 0.5, 1.5


class Rounding(Trainable):
    """A trainable weight whose latent codes are no parameter: they follow from `nudge` and `stretch`."""

    def __init__(self, layer: Weighted, unrounded: Tensor, dtype: torch.dtype) -> None:
        assert layer.quantized
        super().__init__(layer.quantized, unrounded, dtype)
        self.in_steps = self.latent.detach() - self.offset  # w / scale
        self.nudge = torch.nn.Parameter(torch.zeros_like(self.in_steps))
        del self.latent

    def update_latent(self) -> None:
        moved = self.in_steps / self.stretch[..., None] + self.nudge + self.offset
        self.latent = moved.clamp(self.grid.low - UNDER_HALF, self.grid.high + UNDER_HALF)  # type: ignore[assignment]


def signed_step(parameter: Tensor, rate: float, bounds: tuple[float, float]) -> None:
    assert parameter.grad is not None
    parameter.data.sub_(parameter.grad.sign_(), alpha=rate).clamp_(*bounds)
    parameter.grad = None


@collective
def tune(
    block: Block,
    unrounded: dict[Weighted, Tensor],
    inputs: Tensor,
    targets: Tensor,
    positions: PositionInputs,
    options: AutoRoundOptions,
) -> None:
    """Quantize the block's layers again, so that it takes `inputs` closer to `targets`, both [samples, length, dim].

    `unrounded` holds the values that each layer's codes round. Each rank has its share of the samples.
    """
    roundings = {layer: Rounding(layer, matrix, fast_dtype(inputs.device)) for layer, matrix in unrounded.items()}
    for layer, rounding in roundings.items():
        attach(layer, rounding)
    nudge_rate = 1 / options.iterations if options.rounding_lr is None else options.rounding_lr
    stretch_rate = 1 / options.iterations if options.scale_lr is None else options.scale_lr
    generator = torch.Generator().manual_seed(options.seed)
    sample_count = sum(collectives.all_gather(len(inputs)))

    for step in range(options.iterations):
        # All ranks draw the same batch. Samples were dealt to them in turn, and each takes those that it holds.
        batch = torch.randperm(sample_count, generator=generator)[:BATCH]
        held = within_own_share(batch)
        with torch.enable_grad():
            for rounding in roundings.values():
                rounding.update_latent()
            if len(held):
                with fast_layers(inputs.device):
                    error = block(inputs[held], positions.rows(held)) - targets[held]
                relative = error.square().sum(-1) / targets[held].square().sum(-1).clamp_min(1e-12)
                relative.sum().backward()
        collectives.all_reduce_gradients(
            part for rounding in roundings.values() for part in (rounding.nudge, rounding.stretch)
        )
        decay = 1 - step / options.iterations
        for rounding in roundings.values():
            signed_step(rounding.nudge, nudge_rate * decay, NUDGE_BOUNDS)
            signed_step(rounding.stretch, stretch_rate * decay, STRETCH_BOUNDS)

    for layer, rounding in roundings.items():
        rounding.update_latent()
        layer.quantize(rounding.result())
