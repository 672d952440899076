"""The file beside a quantized checkpoint that holds its history, its grids and every activation range."""

from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import torch

from runtime.model import activations
from runtime.model.decoder import Decoder
from runtime.model.layers import quantized_weights, weighted
from runtime.model.model import Model
from runtime.model.sinks import SinkPlan
from runtime.quantized.bands import bands_that_fit
from runtime.quantized.taps import Encoding, encodings, taps
from runtime.quantized.weights import SMALLEST_SCALE, Grid, QuantizedWeight
from runtime.records.history import History
from runtime.records.migrations import checkpoint_from_1
from runtime.records.scores import without_empty_later_keys
from runtime.records.serialization import from_json, to_json
from runtime.records.versioned import FORMAT_VERSION, read_current
from runtime.source import Source
from runtime.system.errors import Refusal
from runtime.system.files import write_json

RECORD = "activation_ranges.json"


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How a decoder rounds its activations."""

    context: int  # that which it was made for. Static ranges hold no further
    spikes: list[list[int]]  # for each MLP, the channels that take the side path
    ranges: dict[str, tuple[float, int, int]]  # for each tap: scale, zero point and bits
    dynamic: bool = False  # each linear rounds its inputs token by token
    sinks: dict[str, SinkPlan] = field(default_factory=dict)  # by the path of a branch's mixer
    key_offsets: dict[str, list[float]] = field(default_factory=dict)  # by the path of an attention
    floors_sums: bool = False  # matrix products round their sums as the HTP does
    float16_cache: bool = False

    @classmethod
    def of(cls, decoder: Decoder) -> Rounding:
        return Rounding(
            context=decoder.context,
            spikes=activations.spikes(decoder),
            ranges={name: astuple(encoding) for name, encoding in encodings(decoder).items()},
            dynamic=decoder.lm_head.dynamic,
            sinks=activations.sink_plans(decoder),
            key_offsets=activations.key_offsets(decoder),
            floors_sums=activations.floors_sums(decoder),
            float16_cache=activations.has_float16_cache(decoder),
        )

    @property
    def rounds(self) -> bool:
        return self.dynamic or bool(self.ranges)

    def apply(self, decoder: Decoder, tokens: int) -> None:
        """`tokens` is the size of the tokenizer."""
        activations.clear(decoder)
        if self.rounds:
            activations.hide_padding(decoder, tokens)
        activations.set_dynamic(decoder, self.dynamic)
        activations.set_float16_cache(decoder, self.float16_cache)
        if not self.ranges:
            return
        self.check_shapes(decoder)
        activations.set_sink_plans(decoder, self.sinks)
        activations.set_key_offsets(decoder, self.key_offsets)
        activations.set_spikes(decoder, self.spikes)
        if odd := sorted(taps(decoder).keys() ^ self.ranges.keys()):
            raise Refusal(f"{RECORD} does not belong to this checkpoint: they disagree about {odd[0]}.")
        stored = {name: Encoding(*fields) for name, fields in self.ranges.items()}
        activations.set_encodings(decoder, stored, self.floors_sums)

    def check_shapes(self, decoder: Decoder) -> None:
        widths = [mixer.writer.shape[1] for mixer in activations.spike_sites(decoder)]
        fitting = (set(channels) <= set(range(width)) for channels, width in zip(self.spikes, widths, strict=True))
        if len(self.spikes) != len(widths) or not all(fitting):
            raise Refusal(f"{RECORD} does not belong to this checkpoint: its spikes do not fit the model.")
        keys = {path: attention.k_proj.shape[0] for path, attention in activations.attentions(decoder).items()}
        if any(len(offsets) != keys.get(path) for path, offsets in self.key_offsets.items()):
            raise Refusal(f"{RECORD} does not belong to this checkpoint: its key offsets do not fit the model.")


@dataclass(frozen=True, kw_only=True)
class Record(Rounding):
    history: History
    grids: dict[str, Grid] | None = None  # by layer. The weights' own file has no word for some of what these say
    narrow_bands: tuple[int, ...] | None = None  # of the head
    old_location: Source | None = None  # of the origin, in a file of format 1

    def state_grids(self, decoder: Decoder) -> None:
        """Give the loaded weights their own grids. Format 1 lacks those, so there the values must show them."""
        for name, layer in weighted(decoder).items():
            if not (weight := layer.quantized):
                continue
            grid = (self.grids or {}).get(name, weight.grid)
            fitting = narrow = bands_that_fit(weight) if layer is decoder.lm_head else ()
            if layer is decoder.lm_head and self.narrow_bands is not None:
                narrow = self.narrow_bands
            if not (lies_on(weight, grid) and set(narrow) <= set(fitting)):
                raise Refusal(f"{RECORD} does not belong to this checkpoint: {name} is not on the grid that it states.")
            layer.quantize(replace(weight, grid=grid, narrow_bands=narrow))


def lies_on(weight: QuantizedWeight, grid: Grid) -> bool:
    columns = weight.codes.shape[1]
    if (grid.bits, grid.floating) != (weight.grid.bits, weight.grid.floating):
        return False
    if (grid.group_size or columns) != (weight.grid.group_size or columns):
        return False
    if grid.signed_scales and grid.superblock and (not grid.group_size or columns % grid.superblock):
        return False
    return not (grid.lpbq or grid.bfloat or grid.signed_scales) or torch.allclose(
        grid.snap(weight.scales), weight.scales, 1e-6, SMALLEST_SCALE
    )


def write(folder: Path, model: Model) -> None:
    weights = quantized_weights(model.decoder)
    content = {
        "history": without_empty_later_keys(to_json(model.history)),
        "grids": {name: to_json(weight.grid) for name, weight in weights.items()},
        "narrow_bands": head.narrow_bands if (head := model.decoder.lm_head.quantized) else (),
        **to_json(Rounding.of(model.decoder)),
    }
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **content})


def read(folder: Path | None) -> Record | None:
    """None for a checkpoint that another tool wrote."""
    if folder is None or not (folder / RECORD).exists():
        return None
    return from_json(Record, read_current(folder / RECORD, [checkpoint_from_1]), folder / RECORD)
