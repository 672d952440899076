"""Our grids and blocks, against the `gguf` package's own quantizer and reader."""

import pytest
import torch
from gguf import quants

from backends.gguf.blocks import Q4_0, Q6_K, Q8_0, TYPES, pack
from export.solvers import SOLVERS


def matrix():
    """Its rows go from zeros, through sizes whose scales are subnormal in float16, to large ones."""
    sizes = torch.cat([torch.zeros(1), torch.logspace(-7, 2, 31)])
    return torch.randn(32, 512, generator=torch.Generator().manual_seed(0)) * sizes[:, None]


@pytest.mark.parametrize("solver", ["rtn", "gptq", "hqq"])
@pytest.mark.parametrize("grid", TYPES, ids=str)
def test_the_blocks_hold_exactly_the_solved_weights(grid, solver):
    weight = SOLVERS[solver](matrix(), grid)
    blocks = pack(weight)
    assert torch.equal(torch.from_numpy(quants.dequantize(blocks.numpy(), TYPES[grid])), weight.dequantize())
    assert blocks.numel() == weight.size and torch.equal(grid.snap(weight.scales), weight.scales)


def test_signed_scales_round_no_worse_than_the_reference_quantizer():
    floats = matrix()[-8:]
    theirs = torch.from_numpy(quants.dequantize(quants.quantize(floats.numpy(), TYPES[Q4_0]), TYPES[Q4_0]))
    ours = SOLVERS["hqq"](floats, Q4_0)
    assert (ours.scales < 0).any() and (ours.dequantize() - floats).norm() < 0.97 * (theirs - floats).norm()


def test_six_bits_have_about_a_quarter_of_the_error_of_four():
    floats = matrix()[-8:]
    four, six = ((SOLVERS["hqq"](floats, grid).dequantize() - floats).norm() for grid in (Q4_0, Q6_K))
    assert six < four / 4


def test_no_byte_is_one_that_the_kernels_cannot_negate():
    assert SOLVERS["rtn"](matrix(), Q8_0).codes.min() == -127
