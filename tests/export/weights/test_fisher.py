import torch
from hypothesis import given
from hypothesis import strategies as st

from eval.metrics import divergence
from export import api
from export.weights import fisher
from runtime.model.layers import Linear


def test_the_random_gradients_have_the_hessian_of_kl_as_their_covariance(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    decoder, generator = api.load(checkpoint, 64).decoder, torch.Generator().manual_seed(0)
    x, count = torch.randn(decoder.config.dim, generator=generator), 8192
    with torch.enable_grad():
        exact = torch.autograd.functional.hessian(lambda y: divergence(decoder.logits(x), decoder.logits(y)), x)
    rows = fisher.loss_gradient(decoder, x.repeat(1, count, 1), torch.rand(1, count, generator=generator))[0]
    assert (rows.T @ rows / count - exact).norm() < 0.1 * exact.norm()


@given(heights=st.lists(st.integers(1, 9000), min_size=1, max_size=3))
def test_a_teams_groups_hold_each_row_once_and_in_order(heights):
    groups = fisher.row_groups([Linear(1, height, bias=False) for height in heights])
    for index, height in enumerate(heights):
        assert [row for spans in groups for row in range(height)[spans[index]]] == list(range(height))
    if min(heights) >= 16:
        assert max(sum(map(fisher.height, spans)) for spans in groups) <= fisher.WIDEST + len(heights)
