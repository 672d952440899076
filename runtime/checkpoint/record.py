"""The file beside a quantized checkpoint that holds its history and every activation range."""

from dataclasses import astuple, dataclass
from pathlib import Path

from runtime.model.activations import clear, hide_padding, set_dynamic, set_encodings, set_spikes, spikes
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.taps import Encoding, encodings, taps
from runtime.records.history import History
from runtime.records.migrations import checkpoint_from_1
from runtime.records.serialization import to_json
from runtime.records.versioned import FORMAT_VERSION, read_record
from runtime.source import Source
from runtime.system.errors import Refusal
from runtime.system.files import write_json

RECORD = "activation_ranges.json"


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How a decoder rounds its activations."""

    context: int  # that which it was made for. Static ranges hold no further
    spikes: list[list[int]]  # for each block, the MLP channels that take the side path
    ranges: dict[str, tuple[float, int, int]]  # for each tap: scale, zero point and bits
    dynamic: bool = False  # each linear rounds its inputs token by token

    @classmethod
    def of(cls, decoder: Decoder) -> "Rounding":
        ranges = {name: astuple(encoding) for name, encoding in encodings(decoder).items()}
        return Rounding(context=decoder.context, spikes=spikes(decoder), ranges=ranges, dynamic=decoder.lm_head.dynamic)

    @property
    def rounds(self) -> bool:
        return self.dynamic or bool(self.ranges)

    def apply(self, decoder: Decoder, tokens: int) -> None:
        """`tokens` is the size of the tokenizer."""
        clear(decoder)
        if self.rounds:
            hide_padding(decoder, tokens)
        set_dynamic(decoder, self.dynamic)
        if not self.ranges:
            return
        width = decoder.config.hidden_dim
        if len(self.spikes) != len(decoder.layers) or any(not 0 <= at < width for each in self.spikes for at in each):
            raise Refusal(f"{RECORD} does not belong to this checkpoint: its spikes do not fit the model.")
        set_spikes(decoder, self.spikes)
        if odd := sorted(taps(decoder).keys() ^ self.ranges.keys()):
            raise Refusal(f"{RECORD} does not belong to this checkpoint: they disagree about {odd[0]}.")
        set_encodings(decoder, {name: Encoding(*fields) for name, fields in self.ranges.items()})


@dataclass(frozen=True, kw_only=True)
class Record(Rounding):
    history: History
    old_location: Source | None = None  # of the origin, in a file of format 1


def write(folder: Path, model: Model) -> None:
    content = {"history": to_json(model.history), **to_json(Rounding.of(model.decoder))}
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **content})


def read(folder: Path | None) -> Record | None:
    """None for a checkpoint that another tool wrote."""
    if folder is None or not (folder / RECORD).exists():
        return None
    return read_record(Record, folder / RECORD, [checkpoint_from_1])
