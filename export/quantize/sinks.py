"""Finds the branches in which attention sinks arise, and plans their limiters. `runtime.model.sinks` has the method."""

from dataclasses import replace

import torch
from torch import Tensor

from runtime.model.activations import set_sink_plans, sink_plans
from runtime.model.block import Block, Branch
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.mlp import Mlp
from runtime.model.positions import PositionInputs
from runtime.model.sinks import SinkPlan, TokenGain
from runtime.system import collectives
from runtime.system.marks import collective

# A token's peak is its largest magnitude. A token is ordinary if its peak is at most this many times the median one.
ORDINARY = 8
SINK_RATIO = 8  # a limiter is worth its ops once it makes the ordinary tokens' step this much finer
DEEPEST = 4096  # no limiter divides by more than this, so that its gain keeps a few of its 16 bits


def peaks(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True)


def limit_for(token_peaks: Tensor) -> float | None:
    """The greatest peak of an ordinary token, or None if no token stands out from those."""
    if not token_peaks.isfinite().all():  # the ranges' observers refuse such a model, and name the place
        return None
    ordinary = token_peaks[token_peaks <= ORDINARY * token_peaks.median()]
    limit, greatest = ordinary.max().item(), token_peaks.max().item()
    return max(limit, greatest / DEEPEST) if greatest > SINK_RATIO * limit > 0 else None


def plan_branch(block: Block, index: int, x: Tensor, positions: PositionInputs, gain: TokenGain) -> Tensor:
    """Gives the block's branch its plan. Takes the stream before the branch, and returns the stream after it."""
    entering, seen = gain.value, dict[str, Tensor]()

    def attempt(plan: SinkPlan) -> Tensor:
        block.plan_sinks(index, plan)
        branch, gain.value = block.branches[index], entering
        watchers = {
            branch.mixer.mixed_tap: lambda mixed: seen.update(mixed=peaks(mixed)),
            branch.mixer.writer.out: lambda written: seen.update(written=peaks(written)),
        }
        with watching(watchers):
            return branch.run(x, positions, None, gain)

    plan, branch = SinkPlan(carries=entering is not None), block.branches[index]
    result = attempt(plan)
    # A large product that the writer ignores makes no sink. A gain would only shrink the rest of those tokens.
    if takes_gain_inside(branch) and limit_for(seen["mixed"]) and limit_for(seen["written"]):
        carried = seen["mixed"] if entering is None or branch.has_out_norm else seen["mixed"] * entering
        plan = replace(plan, in_mlp=True, product_limit=limit_for(carried))
        result = attempt(plan)
    if limit := limit_for(peaks(result)):
        result = attempt(replace(plan, stream_limit=limit))
    return result


def takes_gain_inside(branch: Branch) -> bool:
    """An MLP's output is proportional to its up projection, unless it adds a bias at the end."""
    return isinstance(branch.mixer, Mlp) and branch.mixer.writer.bias is None


@collective
@torch.no_grad()
def limit_sinks(decoder: Decoder, samples: Tensor) -> None:
    """Each plan depends on the gains before it, so the branches are planned in order, on samples [B, N]."""
    if not all(branch.has_norm for block in decoder.config.blocks for branch in block.branches):
        return  # a branch that reads the stream without a norm would see the gain
    (x, inputs), gain = decoder.enter(samples.to(decoder.device)), TokenGain()
    for block, positions in zip(decoder.blocks, inputs, strict=True):
        for index in range(len(block.branches)):
            x = plan_branch(block, index, x, positions, gain)
        x = block.finish(x)
    set_sink_plans(decoder, collectives.broadcast(sink_plans(decoder)))
