import pytest
import torch
from hqq.core.quantize import Quantizer
from hypothesis import given
from hypothesis import strategies as st

from export.solvers import SOLVERS, gptq, hqq, rtn
from export.solvers.hessians import STRIP, add_upper_gram, damped, factor, mirrored, moments
from export.solvers.rounding import compensate
from runtime.quantized.weights import Grid, QuantizedWeight, lpbq_parts

GRIDS = [Grid(4), Grid(8), Grid(4, 16, lpbq=True), Grid(4, 16), Grid(4, 16, symmetric=False), Grid(4, symmetric=False)]


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def correlated(size, seed):
    x = normal(4 * size, size, seed=seed) @ (normal(size, size, seed=seed + 1) * torch.logspace(0, -1.5, size)).T
    return damped(x.T @ x / len(x), 0.01)


@given(
    solver=st.sampled_from(list(SOLVERS)), grid=st.sampled_from(GRIDS), seed=st.integers(0, 99), size=st.integers(-6, 3)
)
def test_every_solver_lands_on_its_grid_near_the_weight(solver, grid, seed, size):
    weight = normal(12, 64, seed=seed) * 10.0**size
    weight[3], weight[5, :16] = 0, 0
    result = SOLVERS[solver].solve(weight, grid, None)
    assert grid.low <= result.codes.min() and result.codes.max() <= grid.high
    assert (result.scales > 0).all() and (result.zeros is None) == grid.symmetric
    assert (result.dequantize() - weight).norm() < 2.3 * 2.0**-grid.bits * weight.norm()
    assert not result.dequantize()[3].any()
    if grid.lpbq:
        assert torch.equal(torch.mul(*lpbq_parts(result.scales)), result.scales)


def error(solver, weight, grid, costs=None):
    return (solver.solve(weight, grid, costs).dequantize() - weight).square()


@pytest.mark.parametrize("grid", [Grid(4), Grid(8), Grid(4, 16), Grid(4, 16, symmetric=False)], ids=str)
def test_rtn_takes_the_nearest_code_on_the_finest_step_that_clips_nothing(grid):
    weight = normal(12, 64) + 1
    result = rtn.solve(weight, grid)
    errors, codes = grid.grouped(result.dequantize() - weight), grid.grouped(result.codes)
    assert (errors.abs() <= 0.501 * result.scales[..., None]).all()
    reach_low, reach_high = codes.amin(-1) == grid.low, codes.amax(-1) == grid.high
    assert (reach_low | reach_high).all()


def test_zero_points_halve_the_step_of_weights_of_one_sign():
    weight = normal(12, 64).abs()
    assert error(rtn, weight, Grid(4, symmetric=False)).sum() < 0.3 * error(rtn, weight, Grid(4)).sum()


@pytest.mark.parametrize("solver", [gptq, hqq], ids=["gptq", "hqq"])
@pytest.mark.parametrize(("grid", "share"), [(Grid(4), 0.7), (Grid(4, 64), 0.93)], ids=["per-channel", "groups"])
def test_a_searched_step_beats_the_one_that_clips_nothing(solver, grid, share, monkeypatch):
    monkeypatch.setattr(hqq, "ITERATIONS", 0)
    weight = normal(64, 1024) * normal(64, 1024, seed=1).mul(0.3).exp()
    assert error(solver, weight, grid, torch.ones(1024)).sum() < share * error(rtn, weight, grid).sum()


@pytest.mark.parametrize("solver", [gptq, hqq], ids=["gptq", "hqq"])
def test_a_costly_column_is_not_clipped(solver):
    weight, costs = normal(64, 512), torch.ones(512)
    weight[:, 7], costs[7] = 7.0, 100.0
    weighed, equal = (error(solver, weight, Grid(4), given) for given in (costs, torch.ones(512)))
    assert (weighed @ costs).sum() < 0.3 * (equal @ costs).sum()


def on_a_hidden_grid(outlier):
    """Whole numbers, but for the first column. That moves the search's candidates off the true step, which is 1."""
    weight = torch.randint(-7, 8, (16, 512), generator=torch.Generator().manual_seed(0)).float()
    weight[:, 0] = outlier
    return weight


@pytest.mark.parametrize("grid", [Grid(4), Grid(4, 64)], ids=str)
def test_hqqs_updates_find_a_step_between_the_searched_ones(grid):
    weight, costs = on_a_hidden_grid(7.2), torch.ones(512)
    assert error(hqq, weight, grid, costs).sum() < 0.2 * error(gptq, weight, grid, costs).sum()


def test_hqqs_shrinkage_keeps_a_clipped_outlier_from_pulling_the_step(monkeypatch):
    weight, costs = on_a_hidden_grid(14.0), torch.ones(512)
    robust = error(hqq, weight, Grid(4), costs)[:, 1:].sum()
    monkeypatch.setattr(hqq, "BETA", 1e-9)  # no error is then large enough to count as sparse
    assert robust < 0.2 * error(hqq, weight, Grid(4), costs)[:, 1:].sum()


def test_hqq_with_zero_points_is_the_packages_solver():
    """The package keeps zero points as floats. A checkpoint stores integers, so ours are those, rounded."""
    weight = normal(32, 128) * 0.05
    ours = hqq.solve(weight, Grid(4, 64, symmetric=False))
    codes, meta = Quantizer.quantize(weight, 4, group_size=64, round_zero=True, axis=1, bitpack=False, device="cpu")
    torch.testing.assert_close(ours.scales.flatten(), meta["scale"].flatten())
    assert torch.equal(ours.zeros.flatten() + 8.0, meta["zero"].flatten().round())
    theirs = (codes - meta["zero"]) * meta["scale"]
    assert (ours.dequantize() - weight).abs().mean() < 1.05 * (theirs.view_as(weight) - weight).abs().mean()


def test_hqq_moves_a_zero_point_when_the_packages_solver_moves_it_past_half_a_step():
    """That is rare. All other zero points round back to where they began, which is where `rtn` leaves them."""
    weight, grid = normal(256, 256) * 0.05, Grid(4, 16, symmetric=False)
    weight[:, ::16], weight[:, 1::16] = -0.1, 0.1  # each group spans zero, which only our range must include
    _, meta = Quantizer.quantize(weight, 4, group_size=16, round_zero=True, axis=1, bitpack=False, device="cpu")
    theirs = meta["zero"].flatten() - 8
    ours, start = (solver.solve(weight, grid).zeros.flatten() for solver in (hqq, rtn))
    assert (ours - theirs).abs().max() < 0.51 and (start - theirs).abs().max() > 0.55


def test_hqq_on_the_symmetric_grid_beats_rtn_and_torchaos_scale_only_hqq():
    from torchao.quantization.quant_primitives import _choose_qparams_and_quantize_scale_only_hqq as torchao_hqq

    weight = normal(64, 512) * normal(64, 512, seed=1).mul(0.3).exp()
    codes, scales = torchao_hqq(weight, [1, 512], -8, 7)
    ours = (hqq.solve(weight, Grid(4), torch.ones(512)).dequantize() - weight).norm()
    assert ours <= (codes * scales - weight).norm() < (rtn.solve(weight, Grid(4)).dequantize() - weight).norm()


def test_hqq_without_data_spares_a_rows_outliers():
    weight, inputs = normal(64, 512), normal(256, 512, seed=1)
    weight[:, 7], inputs[:, 7] = 7.0, inputs[:, 7] * 10
    guessed, equal = (hqq.solve(weight, Grid(4), costs).dequantize() - weight for costs in (None, torch.ones(512)))
    assert (inputs @ guessed.T).norm() < 0.7 * (inputs @ equal.T).norm()


def cheapest_move(weight, hessian, place, value):
    """By least squares: the matrix nearest `weight` under the Hessian, of those with that value at that flat place."""
    free, change = torch.arange(weight.numel()) != place, torch.zeros(weight.numel())
    change[place] = value - weight.flatten()[place]
    change[free] = -torch.linalg.solve(hessian[free][:, free], hessian[free, place] * change[place])
    return weight + change.view_as(weight)


@given(seed=st.integers(0, 99), row=st.integers(0, 3), column=st.integers(0, 9))
def test_unclipping_one_weight_is_the_cheapest_move_that_brings_it_in(seed, row, column):
    weight = normal(4, 10, seed=seed) * 0.1
    inputs, outputs = damped(correlated(10, seed), 1), damped(correlated(4, seed + 7), 1)
    weight[row, column] = 9.0
    start = QuantizedWeight.nearest(weight, Grid(4), torch.ones(4, 1) / hqq.FINER)
    columns, rows = (factor(hessian, torch.randperm(len(hessian)), invert=True) for hessian in (inputs, outputs))
    moved, _ = hqq.unclip(weight, start, columns, rows)
    expected = cheapest_move(weight, torch.kron(outputs, inputs), row * 10 + column, 7 + hqq.MARGIN)
    torch.testing.assert_close(moved, expected, atol=1e-3, rtol=0)


def test_unclipping_lowers_the_loss_of_compensated_rounding():
    weight, hessian = normal(64, 256) * normal(64, 256, seed=3).mul(0.3).exp(), correlated(256, 1)
    columns = factor(hessian, invert=True)
    start = hqq.solve(weight, Grid(4), columns.costs)

    def loss(matrix, steps):
        errors = compensate(matrix, steps, columns, None, 32)[0].dequantize() - weight
        return (errors @ hessian * errors).sum()

    assert loss(*hqq.unclip(weight, start, columns, None)) < 0.9 * loss(weight, start)


def textbook_gptq(weight, start, hessian):
    """Column by column, with the inverse Hessian downdated at each step, as the paper derives it."""
    weight, inverse, codes = weight.double(), hessian.double().inverse(), torch.empty_like(start.codes)
    for j in range(weight.shape[1]):
        group = j // (start.grid.group_size or weight.shape[1])
        scale, zero = start.scales[:, group], 0 if start.zeros is None else start.zeros[:, group]
        codes[:, j] = ((weight[:, j] / scale).round() + zero).clamp(start.grid.low, start.grid.high)
        weight -= torch.outer(weight[:, j] - (codes[:, j].double() - zero) * scale, inverse[j] / inverse[j, j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes


@given(grid=st.sampled_from(GRIDS), block=st.integers(1, 70), seed=st.integers(0, 99))
def test_compensation_is_textbook_gptq_at_any_block_size(grid, block, seed):
    weight, hessian = normal(10, 48, seed=seed), correlated(48, seed)
    start = rtn.solve(weight, grid)
    result, _ = compensate(weight, start, factor(hessian, torch.arange(48)), None, block)
    assert (result.codes == textbook_gptq(weight, start, hessian)).float().mean() > 0.9  # a tie changes a row's rest


def test_two_sided_compensation_is_gptq_on_the_kronecker_product():
    weight, inputs, outputs = normal(6, 20), correlated(20, 1), correlated(6, 5)
    start = QuantizedWeight.nearest(weight, Grid(4), torch.full((6, 1), 0.4))
    result, _ = compensate(weight, start, factor(inputs, torch.arange(20)), factor(outputs, torch.arange(6)), 8)
    flat = QuantizedWeight(Grid(4), start.codes.view(1, -1), start.scales[:1])
    assert torch.equal(result.codes.view(1, -1), textbook_gptq(weight.view(1, -1), flat, torch.kron(outputs, inputs)))


def test_each_refinement_lowers_the_loss_and_predicts_it():
    weight, inputs, outputs = normal(100, 150), correlated(150, 1), correlated(100, 5)
    start, columns = rtn.solve(weight, Grid(4)), factor(inputs)
    rows = factor(outputs, outputs.diagonal().argsort(descending=True), band=7)
    both, wanted = compensate(weight, start, columns, rows, 32)
    errors = [result.dequantize() - weight for result in (start, compensate(weight, start, columns, None, 32)[0], both)]
    nearest, one_sided, two_sided = ((outputs @ error @ inputs * error).sum().item() for error in errors)
    assert two_sided < 0.7 * one_sided < 0.49 * nearest
    assert (rows.costs @ (wanted - both.dequantize()).square() @ columns.costs).item() == pytest.approx(
        two_sided, rel=0.1
    )


def test_the_pivot_order_beats_that_of_the_diagonal():
    """The large channels nearly repeat sums of the small ones, so each costs little once the others are known."""
    sources = normal(1024, 128)
    sums = sources @ normal(128, 128, seed=1) / 8 + 0.05 * normal(1024, 128, seed=2)
    x = torch.cat([sources, sums], 1)
    weight, hessian = normal(64, 256), damped(x.T @ x / len(x), 0)

    def loss(order):
        result, _ = compensate(weight, rtn.solve(weight, Grid(8)), factor(hessian, order), None, 32)
        return (x @ (result.dequantize() - weight).T).square().sum()

    assert loss(None) < 0.9 * loss(hessian.diagonal().argsort(descending=True))


@pytest.mark.parametrize("channels", [5, 64, 200])
def test_choosing_the_order_while_factoring_gives_the_factors_of_that_order(channels):
    hessian = correlated(channels, 1)
    chosen = factor(hessian, invert=True)
    given = factor(hessian.double(), chosen.order)
    assert sorted(chosen.order.tolist()) == list(range(channels))
    torch.testing.assert_close(chosen.costs.double(), given.costs, rtol=1e-2, atol=0)
    torch.testing.assert_close(chosen.matrix.double(), given.matrix, rtol=0, atol=1e-2)
    torch.testing.assert_close(chosen.inverse @ hessian, torch.eye(channels), rtol=0, atol=1e-2)


@pytest.mark.parametrize("width", [1, 5, 2 * STRIP + 70])
def test_the_mirrored_upper_triangle_is_the_gram_matrix(width):
    x, total = normal(width, 9), torch.zeros(width, width)
    add_upper_gram(total, x)
    torch.testing.assert_close(mirrored(total), x @ x.T)


def test_one_huge_token_swamps_neither_the_hessian_nor_the_fit():
    x, misses = normal(1000, 16), normal(1000, 4, seed=1) + normal(1000, 16)[:, :4]
    gram, cross = moments(x, misses)
    x[0] *= 1000
    misses[1] *= 1000
    for capped, clean in zip(moments(x, misses), (gram, cross), strict=True):
        assert (capped - clean).norm() < 0.05 * clean.norm()


@pytest.mark.parametrize("tokens", [0, 1, 3])
def test_dead_channels_zero_rows_and_few_tokens_are_survived(tokens):
    x, weight = torch.cat([normal(tokens, 96), torch.zeros(2, 96)]), normal(8, 96)
    x[:, :40], weight[2] = 0, 0
    hessian = damped(moments(x, None)[0], 0)
    result, _ = compensate(weight, rtn.solve(weight, Grid(4)), factor(hessian), None, 32)
    assert (result.dequantize() - weight).norm() < 0.3 * weight.norm()
