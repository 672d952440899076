"""Trains the codes, scales and norms of the whole model to match the float model's predictions."""

import math

import torch
from torch import Tensor

from export.gradients import backpropagate
from export.precision import fast_dtype, fast_layers
from export.trainable import Trainable, attach
from runtime import ranks
from runtime.decoder import Decoder, Norm
from runtime.layers import frozen, weighted
from runtime.model import fork
from runtime.progress import track

BATCH = 4
# A code that flips by chance undoes the compensation around it, so each starts well away from flipping.
PULL = 0.5
CODE_RATE = 6e-3  # in steps of the grid
GAIN_RATE = 3e-4  # relative
WARM_UP = 8


def distill(student: Decoder, teacher: Decoder, wanted: dict[str, Tensor], samples: Tensor, seed: int) -> Decoder:
    """A trained copy of `student`. `wanted` holds the values that its blocks' codes round, and is emptied."""
    device = student.device
    dtype, student = fast_dtype(device), fork(student)
    layers = weighted(student)
    trainables = {}
    for name in list(wanted):
        if (start := layers[name].quantized) and start.grid.bits < 8:
            start = start.to(device)
            trainables[name] = Trainable(start, wanted.pop(name).to(device).lerp(start.dequantize(), PULL), dtype)
            attach(layers[name], trainables[name])
    norms = [module for module in student.modules() if isinstance(module, Norm)]
    for norm in norms:
        norm.weight = torch.nn.Parameter(norm.weight.clone())
    gains = [*(norm.weight for norm in norms), *(trainable.stretch for trainable in trainables.values())]
    groups = [{"params": gains, "lr": GAIN_RATE}, {"params": [t.latent for t in trainables.values()], "lr": CODE_RATE}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-14, fused=True)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    batches = samples[order].split(max(BATCH, ranks.world()))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / WARM_UP) * (1 + math.cos(math.pi * step / len(batches))) / 2
    )
    head, teacher_head = (model.lm_head.matrix().to(dtype) for model in (student, teacher))

    def backward(tokens: Tensor) -> None:
        with fast_layers(device):
            with torch.no_grad():
                expected = teacher.norm(teacher.hidden(tokens)).flatten(0, 1)
            with torch.enable_grad():
                features = student.norm(student.hidden(tokens))

        def slope(rows: slice, probabilities: Tensor) -> Tensor:
            return probabilities - (expected[rows].to(dtype) @ teacher_head.T).softmax(-1, torch.float32)

        backpropagate(features, head, slope)

    for batch in track(batches):
        if len(share := ranks.mine(batch)):
            backward(share.to(device))
        ranks.sum_gradients(parameter for group in optimizer.param_groups for parameter in group["params"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        for trainable in trainables.values():
            trainable.project()
    for name, trainable in trainables.items():
        layers[name].quantize(trainable.result())
    for norm in norms:
        norm.weight = frozen(norm.weight)
    return student
