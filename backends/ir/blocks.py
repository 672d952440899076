"""What every lowering needs to know of a block. A mixer with no state is traced as it is, whatever it computes."""

from collections.abc import Sequence

import torch
from torch import nn

from backends.ir.graph import Tensor
from backends.ir.trace import replaced
from runtime.model.attention import Attention
from runtime.model.block import Block, BlockState
from runtime.model.decoder import Decoder
from runtime.model.layer_inputs import InputGate
from runtime.model.positions import TABLES, PositionInputs, SharedCache
from runtime.model.recurrence import RecurrentState
from runtime.model.sinks import TokenGain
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


def side_inputs(decoder: Decoder, rows: torch.Tensor, embedded: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Each block's per-layer input, from the `rows` that the CPU has looked up. This is traced."""
    assert decoder.layer_inputs
    return tuple(decoder.layer_inputs(decoder.layer_inputs.table.out(rows), embedded))


def run_block(block: Block, x: torch.Tensor, state: BlockState, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """This is traced, with the `inputs` that `Carried.for_block` gives. Returns what `Carried.take` takes."""
    given, found = iter(inputs), attention_branch(block)
    tables = [next(given) for _ in range(TABLES)]
    layer_input = next(given) if any(isinstance(x.mixer, InputGate) for x in block.branches) else None
    shared = SharedCache((next(given), next(given)) if found and found[1].config.borrows else ())
    gain = TokenGain(next(given, None))
    x = block(x, PositionInputs.of(tables)._replace(layer_input=layer_input, shared=shared), state, gain)
    lent = shared.entries if found and found[1].config.lends else ()
    return [x, *lent, *([] if gain.value is None else [gain.value])]


class Carried:
    """What a graph's blocks take beside the stream and their own state."""

    def __init__(self, decoder: Decoder, tables: Sequence[Tensor], layer_inputs: Sequence[Tensor] = ()) -> None:
        """`tables` are those of one or two `PositionInputs`, end to end."""
        self.tables, self.layer_inputs = decoder.for_each_block([tables[:TABLES], tables[TABLES:]]), layer_inputs
        self.lent: dict[bool, Sequence[Tensor]] = {}  # keys and values, by whether their layer is local
        self.gain: Sequence[Tensor] = ()  # the tokens', from the first block that limits sinks

    def for_block(self, index: int, block: Block) -> list[Tensor]:
        found = attention_branch(block)
        borrowed = self.lent[block.config.local] if found and found[1].config.borrows else ()
        return [*self.tables[index], *self.layer_inputs[index : index + 1], *borrowed, *self.gain]

    def take(self, block: Block, results: Sequence[Tensor]) -> Tensor:
        """Returns the stream."""
        (x, *rest), found = results, attention_branch(block)
        if found and found[1].config.lends:
            self.lent[block.config.local], rest = rest[:2], rest[2:]
        self.gain = rest
        return x
