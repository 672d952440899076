"""A kind of layer that the product has never seen, written against `Mixer` alone, is run and quantized."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import tiny
from backends.xnnpack.target import XnnpackTarget
from eval.metrics import divergence
from export import api
from runtime.decoding.loop import Decoding, generate
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.block import BlockConfig, BranchConfig, BranchNames
from runtime.model.decoder import Decoder
from runtime.model.layers import Linear, quantized_weights
from runtime.model.mixer import Mixer
from runtime.model.mlp import MlpConfig
from runtime.quantized.taps import Tap


@dataclass
class Previous:
    """The last token's values. It cannot go back."""

    last: torch.Tensor | None = None

    def rewind(self, length):
        self.last = self.last if length else None

    def select(self, rows):
        return Previous(self.last[list(rows)])


class Shift(Mixer):
    """Multiplies each token's values by those of the token before."""

    label, reader_names, writer_name = "shift", ("in_proj",), "out_proj"

    def __init__(self, dim, width):
        super().__init__()
        self.in_proj, self.out_proj, self.mixed = Linear(dim, width, False), Linear(width, dim, False), Tap()

    @property
    def mixed_tap(self):
        return self.mixed

    def mix(self, x, positions, state=None):
        values = self.in_proj(x)
        before = F.pad(values[:, :-1], (0, 0, 1, 0))
        if state is not None:
            if state.last is not None:
                before[:, 0] = state.last
            state.last = values[:, -1]
        return self.mixed(values * before)

    def settings(self):
        return []

    def state_size(self, tokens):
        return self.in_proj.shape[0]

    def new_state(self, capacity):
        return Previous()


@dataclass(frozen=True)
class ShiftConfig:
    width: int

    def build(self, dim, norm_eps):
        return Shift(dim, self.width)


def with_blocks(checkpoint, change):
    model = api.load(checkpoint, 48)
    config = model.decoder.config
    torch.manual_seed(0)
    decoder = Decoder(replace(config, blocks=change(*config.blocks)), 48).requires_grad_(False)
    for name, parameter in decoder.named_parameters():
        if "norm" not in name:
            parameter.normal_(std=(2.5 if "head" in name or "embed" in name else 0.8) * parameter.shape[-1] ** -0.5)
    return replace(model, decoder=decoder)


@pytest.fixture(scope="module")
def hybrid(checkpoint):
    def change(first, second):
        shift = BranchConfig(BranchNames("shift_norm", "shift", "shift_out_norm", "shifted"), ShiftConfig(96))
        return first, BlockConfig((shift, second.branches[1]))

    model = with_blocks(checkpoint, change)
    tiny.correlate(model.decoder)
    return model


def test_its_state_survives_pieces_rewinds_and_branches(hybrid):
    engine, tokens = EagerEngine(hybrid.decoder), tiny.random_tokens(24).tolist()
    expected = hybrid.decoder(torch.tensor([tokens]))[0]
    engine.feed([*tokens[:10], 7, 8, 9])
    engine.rewind(10)
    torch.testing.assert_close(engine.feed(tokens[10:22]), expected[10:22], atol=1e-4, rtol=0)
    step = engine.branch()
    step([0, 0], [5, tokens[22]])
    torch.testing.assert_close(step([1], [tokens[23]])[0], expected[23], atol=1e-4, rtol=0)
    engine.rewind()
    assert engine.draft_cost == 1 and list(generate(engine, hybrid.tokenizer, tokens, 4, Decoding(beams=2)))


def test_the_transforms_keep_its_logits_and_the_solver_fits_it(hybrid):
    tokens = tiny.random_tokens(8, 48)
    expected = hybrid.decoder(tokens)
    torch.testing.assert_close(tiny.transformed(hybrid.decoder)[0](tokens), expected, atol=2e-4, rtol=0)

    def kl(**options):
        decoder = api.quantize(hybrid, api.Recipe(calibration_samples=48, **options)).decoder
        assert quantized_weights(decoder)["layers.1.shift.out_proj"].grid.bits == 4
        return divergence(expected[..., : tiny.TOKENS], decoder(tokens)[..., : tiny.TOKENS]).mean()

    assert kl(quantization_mode="16a4w") < 0.7 * kl(quantization_mode="16a4w-rtn", effort="none")


def test_a_backend_names_the_state_that_it_cannot_hold(hybrid, tmp_path):
    model = api.quantize(hybrid, api.Recipe(quantization_mode="8da8w", effort="none"))
    with pytest.raises(api.Refusal, match=r"state of shift"):
        api.lower(model, tmp_path / "out")


def test_layers_of_different_sizes_are_lowered(checkpoint, tmp_path):
    """The second block has other heads and another width, and the third has no attention."""

    def change(first, second):
        attention, mlp = second.branches
        attention = replace(attention, mixer=replace(attention.mixer, n_heads=2, n_kv_heads=1))
        wide = replace(mlp, mixer=MlpConfig(192, "silu", False))
        return first, BlockConfig((attention, wide)), BlockConfig((mlp,))

    model = api.quantize(with_blocks(checkpoint, change), api.Recipe(quantization_mode="8da8w", effort="none"))
    program, tokens = XnnpackTarget().lower(model, tmp_path, True), tiny.random_tokens(40).tolist()
    with XnnpackTarget().trial(model, tmp_path, program) as trial:
        logits = trial.runs[1].engine().feed(tokens)[:, : tiny.TOKENS]
    assert divergence(EagerEngine(model.decoder).feed(tokens)[:, : tiny.TOKENS], logits).mean() < 0.002
