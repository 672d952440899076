"""Has eager mode round the sums of a matrix product as the HTP does.

The HTP multiplies bytes. It takes a 16-bit input as two, and drops the lowest byte of the total. So a sum of products
of codes is rounded down to a multiple of 256, or of 256 x 256 if both sides have 16 bits. In values, the multiple is

    256 x the input's step x the weight's step.

This is often ten times the step of the tensor that holds the result. On the emulator, with 8 bits or fewer on one side
and no bias, the rule is exact. With a bias, or 16 bits on both sides, the HTP may be one more multiple away.
"""

from typing import cast

from torch import Tensor

from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.layers import Linear
from runtime.model.mlp import Mlp
from runtime.quantized.taps import DROPPED, Tap
from runtime.quantized.weights import QuantizedWeight, lpbq_parts


def input_taps(decoder: Decoder) -> dict[Linear, Tap]:
    """The tap that each linear layer reads."""
    found = {decoder.lm_head: decoder.norm.out}
    if decoder.layer_inputs:
        found[decoder.layer_inputs.projection] = cast(Tap, decoder.embed_scale.out)
    for block in decoder.blocks:
        for branch in block.branches:
            found |= dict.fromkeys(branch.mixer.readers, branch.norm.out)
            found[branch.mixer.writer] = branch.mixer.mixed_tap
    return found


def sum_step(tap: Tap) -> float:
    """What this side of a product contributes to the step of its sums."""
    assert tap.encoding
    return tap.encoding.scale * (DROPPED if tap.encoding.bits == 16 else 1)


def row_steps(weight: QuantizedWeight) -> Tensor:
    return (lpbq_parts(weight.scales)[0] if weight.grid.lpbq else weight.scales)[:, 0]


def floor_sums(decoder: Decoder) -> None:
    """Every tap must have its encoding, and every matrix its final steps."""
    for layer, tap in input_taps(decoder).items():
        if layer.quantized:
            layer.out.sum_step = (sum_step(tap) * row_steps(layer.quantized)).to(decoder.device)
    for mlp in decoder.mixers(Mlp):
        if mlp.spikes and (weight := mlp.down_proj.quantized):
            steps = row_steps(weight.columns(mlp.spikes.channels))
            mlp.spikes.projected.sum_step = (sum_step(mlp.spikes.gated) * steps).to(decoder.device)
    for attention in decoder.mixers(Attention):
        attend, owner, like = attention.attend, decoder.cache_owner(attention), decoder.norm.weight
        attend.scores.sum_step = like.new_tensor(sum_step(attention.query_tap) * sum_step(owner.key))
        attend.out.sum_step = like.new_tensor(sum_step(attend.weights) * sum_step(owner.value))
