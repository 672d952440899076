"""Distillation: trains the whole quantized model, the student, to predict what the float model, the teacher, does.

Objective. Minimise, summed over the calibration tokens,

    KL(p || q) = sum over the vocabulary of p * (log p - log q)

    p  [vocabulary]  the teacher's probabilities for the next token
    q  [vocabulary]  the student's

Its gradient at the student's logits is q - p, so the loss itself is never computed. The earlier stages fit one layer at
a time; this one lets every layer make up for every other. It trains the codes and scales of the blocks' layers of under
8 bits (see `export.solvers.trainable`) and the gains of all norms, with Adam, in one pass over the samples.

Paper: Hinton et al., "Distilling the Knowledge in a Neural Network" (2015).
"""

import math

import torch
from torch import Tensor

from export.precision import fast_dtype, fast_layers
from export.solvers.trainable import Trainable, attach
from export.weights.fisher import backpropagate
from runtime.model.decoder import Decoder
from runtime.model.layers import frozen, weighted
from runtime.model.model import fork
from runtime.model.norm import RMSNorm
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import one_for_each, own_share

BATCH = 4  # samples in a step
# A code that flips by chance undoes the error compensation around it. So each latent value is first moved this share
# of the way to its code, away from the edge at which it would flip.
PULL = 0.5
CODE_RATE = 6e-3  # the learning rate of the latent codes, in steps of the grid
GAIN_RATE = 3e-4  # that of the norms' gains and of the factors on the scales, all of which are near 1
WARM_UP = 8  # steps


def attach_trainables(student: Decoder, unrounded: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Trainable]:
    """For each named layer of under 8 bits. Its entry leaves `unrounded`, so that the memory is not held twice."""
    layers, trainables = weighted(student), {}
    for name in list(unrounded):
        start = layers[name].quantized
        if start and start.grid.bits < 8:
            start = start.to(student.device)
            pulled = unrounded.pop(name).to(student.device).lerp(start.dequantize(), PULL)
            trainables[name] = Trainable(start, pulled, dtype)
            attach(layers[name], trainables[name])
    return trainables


def rate_factor(step: int, steps: int) -> float:
    """A linear warm-up, times a cosine decay to zero."""
    return min(1, (step + 1) / WARM_UP) * (1 + math.cos(math.pi * step / steps)) / 2


@collective
def distill(student: Decoder, teacher: Decoder, unrounded: dict[str, Tensor], samples: Tensor, seed: int) -> Decoder:
    """A trained copy of `student`. Each rank takes its share of every batch.

    `unrounded` holds, by layer, the values that its codes round, and is used up. `samples` is [count, length].
    """
    device = student.device
    dtype = fast_dtype(device)
    student = fork(student)
    trainables = attach_trainables(student, unrounded, dtype)
    norms = [module for module in student.modules() if isinstance(module, RMSNorm)]
    for norm in norms:
        norm.weight = torch.nn.Parameter(norm.weight.clone())

    gains = [*(norm.weight for norm in norms), *(trainable.stretch for trainable in trainables.values())]
    latents = [trainable.latent for trainable in trainables.values()]
    groups = [{"params": gains, "lr": GAIN_RATE}, {"params": latents, "lr": CODE_RATE}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-14, fused=True)
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    batches = samples[order].split(one_for_each(BATCH))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, len(batches)))
    student_head, teacher_head = (model.lm_head.matrix().to(dtype) for model in (student, teacher))

    def backward(tokens: Tensor) -> None:
        """The heads are applied to a few tokens at a time, since the logits of a whole batch are large."""
        with fast_layers(device):
            with torch.no_grad():
                teacher_features = teacher.norm(teacher.hidden(tokens)).flatten(0, 1)
            with torch.enable_grad():
                student_features = student.norm(student.hidden(tokens))

        def logit_gradient(rows: slice, q: Tensor) -> Tensor:
            p = (teacher_features[rows].to(dtype) @ teacher_head.T).softmax(-1, torch.float32)
            return q - p

        backpropagate(student_features, student_head, logit_gradient)

    for batch in track(batches):
        share = own_share(batch)
        if len(share):
            backward(share.to(device))
        collectives.all_reduce_gradients([*gains, *latents])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        for trainable in trainables.values():
            trainable.clamp_to_grid()

    layers = weighted(student)
    for name, trainable in trainables.items():
        layers[name].quantize(trainable.result())
    for norm in norms:
        norm.weight = frozen(norm.weight)
    return student
