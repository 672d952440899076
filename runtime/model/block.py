"""A block of the decoder: a list of residual branches, each of which adds something to the residual stream.

    x = x + out_norm(mixer(norm(x)))

A Llama block has two, attention and then the MLP. Most families have no `out_norm`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from runtime.model.mixer import Mixer, MixerConfig, State
from runtime.model.norm import RMSNorm, optional_norm
from runtime.model.positions import PositionInputs
from runtime.quantized.taps import Tap

BlockState = Mapping[str, object]  # by its branch's name, the state of each mixer that has one


@dataclass(frozen=True)
class BranchNames:
    """What a block calls a branch's parts. Checkpoints and stored activation ranges know them by these names."""

    norm: str
    mixer: str
    out_norm: str
    total: str


FIRST_BRANCH = BranchNames("input_layernorm", "self_attn", "attention_out_norm", "attended")
SECOND_BRANCH = BranchNames("post_attention_layernorm", "mlp", "mlp_out_norm", "out")


@dataclass(frozen=True)
class BranchConfig:
    names: BranchNames
    mixer: MixerConfig
    has_out_norm: bool = False


@dataclass(frozen=True)
class BlockConfig:
    branches: tuple[BranchConfig, ...]
    local: bool = False  # it takes the positions of layers with a sliding window, not those of layers that see all


class Branch(NamedTuple):
    """The parts of one branch. The block owns them."""

    name: str  # the mixer's, within the block
    norm: RMSNorm
    mixer: Mixer
    out_norm: nn.Module  # an RMSNorm, or the identity
    total: Tap  # on the stream, once the branch has added to it

    @property
    def has_out_norm(self) -> bool:
        return isinstance(self.out_norm, RMSNorm)


class Block(nn.Module):
    def __init__(self, config: BlockConfig, dim: int, norm_eps: float) -> None:
        super().__init__()
        self.config = config
        for branch in config.branches:
            self.add_module(branch.names.norm, RMSNorm(dim, norm_eps))
            self.add_module(branch.names.mixer, branch.mixer.build(dim, norm_eps))
            self.add_module(branch.names.out_norm, optional_norm(branch.has_out_norm, dim, norm_eps))
            self.add_module(branch.names.total, Tap())

    @property
    def branches(self) -> list[Branch]:
        def parts(names: BranchNames) -> Branch:
            modules = [getattr(self, name) for name in (names.norm, names.mixer, names.out_norm, names.total)]
            return Branch(names.mixer, *modules)

        return [parts(branch.names) for branch in self.config.branches]

    def new_state(self, capacity: int) -> dict[str, State]:
        states = {branch.name: branch.mixer.new_state(capacity) for branch in self.branches}
        return {name: state for name, state in states.items() if state is not None}

    def forward(self, x: Tensor, positions: PositionInputs, state: BlockState | None = None) -> Tensor:
        for branch in self.branches:
            added = branch.mixer(branch.norm(x), positions, state.get(branch.name) if state else None)
            x = branch.total(x + branch.out_norm(added))
        return x
