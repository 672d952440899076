"""AutoRound (Cheng et al., 2023): signed gradient descent on each block's rounding and clipping.

The `auto-round` package gives symmetric weights scales of either sign, which the HTP cannot store.
"""

import torch
from torch import Tensor

from export.precision import fast_dtype, fast_layers
from export.recipe import Recipe
from export.trainable import Trainable, attach
from runtime import ranks
from runtime.decoder import Block, View
from runtime.layers import Weighted

BATCH = 4


class Rounding(Trainable):
    """The weight stays put while its step changes, and `latent` nudges it by at most half a step."""

    def __init__(self, layer: Weighted, wanted: Tensor, dtype: torch.dtype) -> None:
        assert layer.quantized
        super().__init__(layer.quantized, wanted, dtype)
        self.exact = self.latent.detach() - (0 if self.zeros is None else self.zeros)
        self.nudge = torch.nn.Parameter(torch.zeros_like(self.exact))
        del self.latent

    def place(self) -> None:
        moved = self.exact / self.stretch[..., None] + self.nudge + (0 if self.zeros is None else self.zeros)
        self.latent = moved.clamp(self.grid.low - 0.499, self.grid.high + 0.499)  # type: ignore[assignment]


def tune(
    block: Block, wanted: dict[Weighted, Tensor], inputs: Tensor, targets: Tensor, view: View, recipe: Recipe
) -> None:
    """Bring the block's outputs closer to `targets`. `wanted` holds the values that each layer's codes round."""
    roundings = {layer: Rounding(layer, matrix, fast_dtype(inputs.device)) for layer, matrix in wanted.items()}
    for layer, rounding in roundings.items():
        attach(layer, rounding)
    rates = [1 / recipe.iterations if rate is None else rate for rate in (recipe.rounding_lr, recipe.scale_lr)]
    generator, count = torch.Generator().manual_seed(recipe.seed), sum(ranks.gathered(len(inputs)))
    for step in range(recipe.iterations):
        drawn = torch.randperm(count, generator=generator)[:BATCH]
        rows = drawn[drawn % ranks.world() == ranks.rank()] // ranks.world()
        with torch.enable_grad():
            for rounding in roundings.values():
                rounding.place()
            if len(rows):
                with fast_layers(inputs.device):
                    error = block(inputs[rows], view) - targets[rows]
                # The next norm divides by each token's size, and so does this loss; else the sink would be all of it.
                (error.square().sum(-1) / targets[rows].square().sum(-1).clamp_min(1e-12)).sum().backward()
        ranks.sum_gradients(part for rounding in roundings.values() for part in (rounding.nudge, rounding.stretch))
        decay = 1 - step / recipe.iterations
        for rounding in roundings.values():
            for parameter, rate, centre in zip((rounding.nudge, rounding.stretch), rates, (0, 1), strict=True):
                assert parameter.grad is not None
                parameter.data.sub_(parameter.grad.sign_(), alpha=rate * decay).clamp_(centre - 0.5, centre + 0.5)
                parameter.grad = None
    for layer, rounding in roundings.items():
        rounding.place()
        layer.quantize(rounding.result())
