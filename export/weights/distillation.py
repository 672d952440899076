"""Distillation: trains the whole quantized model, the student, to predict what the float model, the teacher, does.

Objective. Minimise, summed over the calibration tokens,

    KL(p || q) = sum over the vocabulary of p * (log p - log q)

    p  [vocabulary]  the teacher's probabilities for the next token
    q  [vocabulary]  the student's

Its gradient at the student's logits is q - p, so the loss itself is never computed. The earlier stages fit one layer at
a time; this one lets every layer make up for every other. It trains the gains of all norms, and the scales of the
blocks' layers of under 8 bits, with Adam, in one pass over the samples.

With enough text it trains those layers' codes too, and then gains the more, the more text it has. The codes start as
real numbers, free to leave the grid. Step by step, those nearest to a whole number are fixed there, and the rest go on
learning, and make up for them. Training through the rounding instead (the straight-through estimator) flips codes by
chance, and each flip undoes the error compensation around it.

Papers: Hinton et al., "Distilling the Knowledge in a Neural Network" (2015); for fixing weights a share at a time, Zhou
et al., "Incremental Network Quantization" (2017).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from export.precision import CPU, fast_dtype, fast_layers
from export.solvers.trainable import Relaxed, attach
from export.weights.fisher import backpropagate
from runtime.model.decoder import Decoder
from runtime.model.layers import frozen, quantized_weights, weighted
from runtime.model.model import fork
from runtime.model.norm import RMSNorm
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import one_for_each, own_share

STEPS = 512  # more text makes the batch larger, to keep to about this many steps, and only then makes more steps
SMALLEST_BATCH, LARGEST_BATCH = 4, 32  # in samples
# A batch is taken in passes, each of which holds about this many values of the residual stream, over all blocks.
PASS_VALUES = {"cpu": 2e7, "cuda": 1.5e8}
GAIN_RATE = 3e-4  # the learning rate of the norms' gains and of the factors on the scales, all of which are near 1
WARM_UP = 8  # steps

CODE_TOKENS = 1_000_000  # with less text than this, the codes would learn its noise
CODE_RATE = 2e-3  # in steps of the grid, at the largest batch. It goes with the root of the batch, as the noise falls
# Between these shares of the run, the share of codes that are free falls geometrically from 1 to LAST_FREE.
FIXING_STARTS, FIXING_ENDS, LAST_FREE = 0.05, 0.9, 5e-4
SURVEYED_CODES = 2**20  # about this many codes are looked at, to find how near a whole number the next must be


def batch_size(samples: int) -> int:
    return min(max(samples // STEPS, SMALLEST_BATCH), LARGEST_BATCH)


def free_share(progress: float) -> float:
    """Of the codes, once this share of the run is done."""
    if progress >= FIXING_ENDS:
        return 0
    return min(1, LAST_FREE ** ((progress - FIXING_STARTS) / (FIXING_ENDS - FIXING_STARTS)))


def fix_nearest(weights: Sequence[Relaxed], share: float) -> None:
    """Fix the free codes that are nearest to the grid, in whichever layer, until about `share` of all are free."""
    reach = torch.tensor(0.5 if share == 0 else -1.0)  # every code, or none
    if 0 < share < 1:
        stride = sum(weight.free.numel() for weight in weights) // SURVEYED_CODES | 1  # odd, to meet every column
        distances = torch.cat([weight.distances(stride) for weight in weights])
        reach = distances.sort().values[int((1 - share) * (len(distances) - 1))]
    for weight in weights:
        weight.fix_within(reach)


def resident(teacher: Decoder, dtype: torch.dtype) -> Decoder:
    """On a GPU, a copy whose blocks' weights stay there. Otherwise they would be sent again in every pass."""
    teacher = fork(teacher)
    for layer in weighted(teacher.layers).values() if teacher.device.type == "cuda" else ():
        layer.like = layer.like.to(dtype)
        layer.assign(layer.matrix())
    return teacher


@collective
def distill(student: Decoder, teacher: Decoder, samples: Tensor, seed: int) -> Decoder:
    """A trained copy of `student`. `samples` is [count, length], and each rank takes its share of every batch."""
    device, config = student.device, student.config
    dtype = fast_dtype(device)
    student, teacher = fork(student), resident(teacher, dtype)
    trains_codes = samples.numel() >= CODE_TOKENS
    layers = weighted(student.layers)
    relaxed = {
        name: Relaxed(weight.to(device), dtype, trains_codes)
        for name, weight in quantized_weights(student.layers).items()
        if weight.grid.bits < 8
    }
    for name, weight in relaxed.items():
        attach(layers[name], weight)
    norms = [module for module in student.modules() if isinstance(module, RMSNorm)]
    for norm in norms:
        norm.weight = torch.nn.Parameter(norm.weight.clone())

    gains = [*(norm.weight for norm in norms), *(weight.stretch for weight in relaxed.values())]
    codes = [weight.latent for weight in relaxed.values() if trains_codes]
    optimizer = torch.optim.Adam([{"params": gains}, {"params": codes}], betas=(0.9, 0.99), eps=1e-14, fused=True)
    student_head, teacher_head = (model.lm_head.matrix().to(dtype) for model in (student, teacher))

    def backward(tokens: Tensor) -> None:
        """The heads are applied to a few tokens at a time, since the logits of a whole batch are large."""
        with fast_layers(device):
            with torch.no_grad():
                teacher_features = teacher.norm(teacher.hidden(tokens)).flatten(0, 1)
            with torch.enable_grad():
                student_features = student.norm(student.hidden(tokens))

        def logit_gradient(rows: slice, q: Tensor) -> Tensor:
            p = teacher.cap(teacher_features[rows].to(dtype) @ teacher_head.T).softmax(-1, torch.float32)
            return q - p

        backpropagate(student_features, student_head, config.logit_cap, logit_gradient)

    size, order = batch_size(len(samples)), torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    batches = samples[order].split(one_for_each(size))
    in_a_pass = max(1, int(PASS_VALUES[device.type] / (config.n_layers * config.dim * samples.shape[1])))
    free = 1.0
    for step, batch in track(list(enumerate(batches))):
        share = own_share(batch)
        for start in range(0, len(share), in_a_pass):
            backward(share[start : start + in_a_pass].to(device))
        collectives.all_reduce_gradients([*gains, *codes])

        warm_up, cosine = min(1, (step + 1) / WARM_UP), (1 + math.cos(math.pi * step / len(batches))) / 2
        # The fewer codes are free, the further each must move to make up for the rest.
        code_rate = CODE_RATE * math.sqrt(size / LARGEST_BATCH / free) if free else 0
        for group, rate in zip(optimizer.param_groups, (GAIN_RATE * cosine, code_rate), strict=True):
            group["lr"] = warm_up * rate
        optimizer.step()
        optimizer.zero_grad()
        if codes and free:
            free = free_share((step + 1) / len(batches))
            fix_nearest(list(relaxed.values()), free)

    for name, weight in relaxed.items():
        layers[name].quantize(weight.result().to(CPU))
    for norm in norms:
        norm.weight = frozen(norm.weight)
    return student
