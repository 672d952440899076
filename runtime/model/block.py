"""A block of the decoder: a list of residual branches, each of which adds something to the residual stream.

    x = x + out_norm(mixer(norm(x)))

A Llama block has two, attention and then the MLP. Most families have no `out_norm`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from runtime.model.mixer import Mixer, MixerConfig, State
from runtime.model.norm import NoNorm, RMSNorm, optional_norm
from runtime.model.positions import PositionInputs
from runtime.model.recurrence import Recurrent
from runtime.model.sinks import SinkPath, SinkPlan, TokenGain
from runtime.quantized.taps import Role, Tap

BlockState = Mapping[str, object]  # by its branch's name, the state of each mixer that has one


@dataclass(frozen=True)
class BranchNames:
    """What a block calls a branch's parts. Checkpoints and stored activation ranges know them by these names."""

    norm: str
    mixer: str
    out_norm: str
    total: str

    @property
    def sinks(self) -> str:
        return f"{self.mixer}_sinks"


FIRST_BRANCH = BranchNames("input_layernorm", "self_attn", "attention_out_norm", "attended")
SECOND_BRANCH = BranchNames("post_attention_layernorm", "mlp", "mlp_out_norm", "out")
THIRD_BRANCH = BranchNames("per_layer_stream", "per_layer", "post_per_layer_input_norm", "with_input")


@dataclass(frozen=True)
class BranchConfig:
    names: BranchNames
    mixer: MixerConfig
    has_out_norm: bool = False
    has_norm: bool = True


@dataclass(frozen=True)
class BlockConfig:
    branches: tuple[BranchConfig, ...]
    local: bool = False  # it takes the positions of layers with a sliding window, not those of layers that see all
    scaled: bool = False  # it ends by multiplying the stream by a stored number


class Branch(NamedTuple):
    """The parts of one branch. The block owns them."""

    name: str  # the mixer's, within the block
    norm: RMSNorm | NoNorm
    mixer: Mixer
    out_norm: nn.Module  # an RMSNorm, or the identity
    total: Tap  # on the stream, once the branch has added to it
    sinks: SinkPath | None  # with static ranges, from the branch in which an attention sink arises

    @property
    def has_out_norm(self) -> bool:
        return isinstance(self.out_norm, RMSNorm)

    def run(self, x: Tensor, positions: PositionInputs, state: object, gain: TokenGain | None) -> Tensor:
        if self.sinks is not None:
            return self.sinks(self, x, positions, state, gain)
        return self.total(x + self.out_norm(self.mixer(self.norm(x), positions, state)))


class Block(nn.Module):
    def __init__(self, config: BlockConfig, dim: int, norm_eps: float) -> None:
        super().__init__()
        self.config = config
        for branch in config.branches:
            self.add_module(branch.names.norm, RMSNorm(dim, norm_eps) if branch.has_norm else NoNorm())
            self.add_module(branch.names.mixer, branch.mixer.build(dim, norm_eps))
            self.add_module(branch.names.out_norm, optional_norm(branch.has_out_norm, dim, norm_eps))
            self.add_module(branch.names.total, Tap())
            self.add_module(branch.names.sinks, None)
        if config.scaled:
            self.layer_scalar = nn.Parameter(torch.empty(1))
            self.scalar, self.scaled = Tap(Role.CONSTANT), Tap()

    @property
    def branches(self) -> list[Branch]:
        def parts(names: BranchNames) -> Branch:
            in_order = names.norm, names.mixer, names.out_norm, names.total, names.sinks
            return Branch(names.mixer, *(getattr(self, name) for name in in_order))

        return [parts(branch.names) for branch in self.config.branches]

    def new_state(self, capacity: int) -> dict[str, State]:
        states = {branch.name: branch.mixer.new_state(capacity) for branch in self.branches}
        return {name: state for name, state in states.items() if state is not None}

    @property
    def recurrent_parts(self) -> list[tuple[str, Recurrent]]:
        """Each with the name of its branch."""
        return [(x.name, part) for x in self.branches for part in x.mixer.modules() if isinstance(part, Recurrent)]

    def plan_sinks(self, index: int, plan: SinkPlan) -> None:
        config, device = self.config.branches[index], self.branches[index].mixer.writer.like.device
        path = None if plan == SinkPlan() else SinkPath(plan, config.has_out_norm).to(device)
        self.add_module(config.names.sinks, path)

    def forward(
        self, x: Tensor, positions: PositionInputs, state: BlockState | None = None, gain: TokenGain | None = None
    ) -> Tensor:
        """A block with plans for sinks needs the `gain` that the blocks before it were given, and may change it."""
        for branch in self.branches:
            x = branch.run(x, positions, state.get(branch.name) if state else None, gain)
        return self.finish(x)

    def finish(self, x: Tensor) -> Tensor:
        """What follows the last branch."""
        return self.scaled(x * self.scalar(self.layer_scalar)) if self.config.scaled else x
