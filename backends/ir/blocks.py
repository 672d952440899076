"""What every lowering needs to know of a block. A mixer with no state is traced as it is, whatever it computes."""

from collections.abc import Sequence

from torch import nn

from backends.ir.graph import Tensor
from backends.ir.trace import replaced
from runtime.model.attention import Attention
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.model.positions import PositionInputs
from runtime.model.recurrence import RecurrentState
from runtime.system.errors import Refusal


def attention_branch(block: Block) -> tuple[str, Attention] | None:
    """The name and the mixer of the block's attention, if it has one."""
    found = None
    for branch in block.branches:
        if isinstance(branch.mixer, Attention) and found is None:
            found = branch.name, branch.mixer
        elif not isinstance(branch.mixer.new_state(1), RecurrentState | None):
            raise Refusal(f"No backend holds the state of {branch.name} ({branch.mixer.label}). Use -qmode int4.")
    return found


def with_attention_kernel(block: Block, name: str, kernel: nn.Module) -> Block:
    """A shallow copy of the block, whose attention computes its dot products with a backend's own `kernel`."""
    return replaced(block, f"{name}.attend", kernel)


def positions_by_block(decoder: Decoder, parts: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """`parts` are the tensors of one or two `PositionInputs`, end to end."""
    size = len(PositionInputs._fields)
    return decoder.for_each_block([parts[:size], parts[size:]])
