"""The file beside a quantized checkpoint that holds every activation range, and how it was made."""

from dataclasses import astuple
from pathlib import Path
from typing import Any

from runtime.activations import clear, hide_padding, set_dynamic, set_encodings, set_spikes, spikes
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.files import read_versioned, write_json
from runtime.model import Model
from runtime.source import to_json
from runtime.taps import Encoding, encodings, taps

RECORD = "activation_ranges.json"
FORMAT_VERSION = 1


def activations(decoder: Decoder) -> dict[str, Any]:
    ranges = {name: astuple(encoding) for name, encoding in encodings(decoder).items()}
    return {"context": decoder.context, "spikes": spikes(decoder), "ranges": ranges, "dynamic": decoder.lm_head.dynamic}


def write(folder: Path, model: Model) -> None:
    content = {"origin": to_json(model.origin), "history": model.history, **activations(model.decoder)}
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **content})


def read(folder: Path | None) -> dict[str, Any]:
    """Empty for a checkpoint that another tool wrote."""
    return read_versioned(folder / RECORD, FORMAT_VERSION) if folder and (folder / RECORD).exists() else {}


def calibrated_context(folder: Path | None) -> int | None:
    """The longest sequence for which the stored ranges hold, if there are any."""
    record = read(folder)
    return record["context"] if record.get("ranges") else None


def restore_ranges(record: dict[str, Any], decoder: Decoder, tokens: int) -> None:
    """Round activations as they were checked, unless the decoder's context is longer than they hold for."""
    clear(decoder)
    if record.get("dynamic"):
        hide_padding(decoder, tokens)
        set_dynamic(decoder, True)
    if not record.get("ranges") or decoder.context > record["context"]:
        return
    hide_padding(decoder, tokens)
    set_spikes(decoder, record["spikes"])
    if odd := sorted(taps(decoder).keys() ^ record["ranges"].keys()):
        raise Refusal(f"{RECORD} does not belong to this checkpoint: they disagree about {odd[0]}.")
    set_encodings(decoder, {name: Encoding(*fields) for name, fields in record["ranges"].items()})
