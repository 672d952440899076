"""Measures how much the model's predictions depend on each layer's outputs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from export.precision import fast_dtype, fast_layers
from runtime.decoder import Decoder
from runtime.layers import weighted
from runtime.progress import track
from runtime.sampling import draw

BATCH_TOKENS = 1024
LOGIT_ROWS = 128
WIDEST = 4096
TOKEN_CAP = 5  # no token's squared gradient counts for more than this many times the mean


def backpropagate(features: Tensor, head: Tensor, slope: Callable[[slice, Tensor], Tensor]) -> None:
    """Backward from a loss whose gradient at the logits is `slope(rows, probabilities)`, a few rows at a time."""
    flat, parts = features.detach().flatten(0, 1).to(head.dtype), []
    for start in range(0, len(flat), LOGIT_ROWS):
        rows = slice(start, start + LOGIT_ROWS)
        parts.append(slope(rows, (flat[rows] @ head.T).softmax(-1, torch.float32)).to(head.dtype) @ head)
    features.backward(torch.cat(parts).view_as(features).to(features.dtype))


def output_hessians(decoder: Decoder, samples: Tensor, seed: int) -> dict[str, Tensor]:
    """For each linear of the blocks, the Fisher information of its outputs, per token.

    A layer wider than WIDEST gets only the diagonal, so that the Hessians never outgrow the model.
    """
    device, generator = decoder.norm.weight.device, torch.Generator().manual_seed(seed)
    layers = {f"layers.{name}": layer for name, layer in weighted(decoder.layers).items()}
    widths = {name: layer.shape[0] for name, layer in layers.items()}
    hessians = {name: torch.zeros([n, n] if n <= WIDEST else [n], device=device) for name, n in widths.items()}

    def record(name: str, gradient: Tensor) -> None:
        rows = gradient[:, 1:].flatten(0, 1)  # the first token is an attention sink, with a gradient unlike any other
        energy = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32).square()
        rows = rows * (TOKEN_CAP * energy.mean() / energy.clamp_min(1e-30)).clamp_max(1).sqrt().to(rows.dtype)
        gram = rows.T @ rows if hessians[name].ndim == 2 else rows.float().square().sum(0)
        hessians[name].add_(gram, alpha=1 / samples.numel())

    def watch(name: str, _layer: object, _inputs: object, output: Tensor) -> None:
        output.register_hook(partial(record, name))

    def slope(_rows: slice, probabilities: Tensor) -> Tensor:
        probabilities[torch.arange(len(probabilities)), draw(probabilities, generator)] -= 1
        return probabilities

    hooks = [layer.register_forward_hook(partial(watch, name)) for name, layer in layers.items()]
    hooks.append(decoder.embed_tokens.register_forward_hook(lambda _layer, _inputs, x: x.requires_grad_()))
    head = decoder.lm_head.matrix().to(fast_dtype(device))
    try:
        for tokens in track(samples.split(max(1, BATCH_TOKENS // samples.shape[1]))):
            with torch.enable_grad(), fast_layers(device):
                features = decoder.norm(decoder.hidden(tokens.to(device)))
            backpropagate(features, head, slope)
    finally:
        for hook in hooks:
            hook.remove()
    return hessians
