"""Opens any SOURCE, for the commands and the API alike, and builds its decoder."""

from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime import bundle, defaults
from runtime.checkpoint import drafts, gptq, layout, multimodal, record, whereabouts
from runtime.checkpoint.adapter import Adapter
from runtime.checkpoint.digests import weights_digest
from runtime.checkpoint.hub import HubCheckpoint
from runtime.checkpoint.meta import MetaCheckpoint
from runtime.checkpoint.record import Record
from runtime.model.config import ModelConfig, parse_config
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.model.model import Model, check_context
from runtime.quantized.weights import QuantizedWeight
from runtime.records.history import History, Origin
from runtime.source import Adapted, MetaFiles, Source, canonical, paths, public_name
from runtime.system.errors import Refusal
from runtime.system.progress import note
from runtime.tokenizer.tokenizer import Tokenizer

FLOAT_COPY = "float"  # the folder in which a `fake` checkpoint keeps its float model


@dataclass(frozen=True)
class Opened:
    """A checkpoint whose small files have been read and checked. Its weights have not, nor been downloaded."""

    source: Source
    files: HubCheckpoint | MetaCheckpoint
    config: ModelConfig
    tokenizer: Tokenizer
    context: int
    record: Record | None  # of a checkpoint that we quantized
    adapter: Adapter | None = None

    @property
    def is_multimodal(self) -> bool:
        return isinstance(self.files, HubCheckpoint) and self.files.is_multimodal

    def note_what_is_left_out(self) -> None:
        if self.is_multimodal:
            note("This checkpoint is multimodal. Its text model is used, and its vision and audio parts are left out.")

    def load(self) -> Model:
        """A model that computes in float32 on the CPU, and rounds its activations as it was checked to."""
        tensors = self.files.tensors()
        weights = take_weights(self.files.settings.get("quantization_config"), tensors)
        stored: layout.Weights = {**tensors, **weights}
        if self.is_multimodal:
            stored = {name: value for key, value in stored.items() if (name := multimodal.text_name(key))}
        if self.adapter:
            stored = self.adapter.merged(stored, self.config.tied, self.is_multimodal)
        decoder = assemble(self.config, self.context, stored)
        source = canonical(self.source)
        if self.record:
            self.record.state_grids(decoder)
            self.record.apply(decoder, len(self.tokenizer))
            table = drafts.read(self.files.folder, self.config.vocab_size) if self.files.folder else None
            return Model(decoder, self.tokenizer, self.record.history, source, self.origin_places(self.record), table)
        commit = self.files.commit if isinstance(self.files, HubCheckpoint) and not self.adapter else None
        origin = Origin(public_name(source), commit, weights_digest(decoder), not weights, weight_count(decoder))
        place = f"{origin.name}@{commit}" if commit else source
        return Model(decoder, self.tokenizer, History(origin), source, (place,))

    def origin_places(self, stored: Record) -> tuple[Source, ...]:
        """Where the float model may be. Its own folder comes before a copy, which may not last."""
        origin = stored.history.origin
        copy = canonical(str(self.files.folder / FLOAT_COPY)) if self.files.folder else None
        local = [place for place in (whereabouts.recall(origin), copy) if place and paths(place)]
        elsewhere = f"{origin.name}@{origin.commit}" if origin.commit else stored.old_location
        return (*local, elsewhere) if elsewhere else tuple(local)


def weight_count(decoder: Decoder) -> int:
    layers = [layer for layer in weighted(decoder).values() if not (decoder.config.tied and layer is decoder.lm_head)]
    return sum(rows * columns for rows, columns in (layer.shape for layer in layers))


def bundle_folder(source: Source) -> Path | None:
    found = paths(source)
    return found[0] if isinstance(source, str) and found and bundle.is_bundle(found[0]) else None


def open_files(source: Source) -> tuple[HubCheckpoint | MetaCheckpoint, Adapter | None]:
    if isinstance(source, MetaFiles):
        return MetaCheckpoint(source), None
    if isinstance(source, Adapted):
        return HubCheckpoint(source.base), Adapter(HubCheckpoint(source.adapter))
    files = HubCheckpoint(source)
    if not files.has_adapter:
        return files, None
    if files.has_weights:
        raise Refusal(
            f"{source} holds both a model and a LoRA adapter, which may or may not have been merged into it.\n"
            f"Give --model {source} --adapter {source} to merge it, or move the adapter's files elsewhere."
        )
    adapter = Adapter(files)
    return adapter.own_base(), adapter


def open_checkpoint(source: Source, context: int | None = None) -> Opened:
    """For sequences of up to `context` tokens. A bundle stands for its quantized checkpoint."""
    if folder := bundle_folder(source):
        if not (folder / bundle.QUANTIZED).is_dir():
            raise Refusal(f"{source} is a bundle that has lost its {bundle.QUANTIZED}/ folder. Copy it again.")
        source = str(folder / bundle.QUANTIZED)
    files, adapter = open_files(source)
    config = parse_config(adapter.applied_to(files.settings) if adapter else files.settings)
    stored = record.read(files.folder)
    context = context or (stored.context if stored else min(defaults.CONTEXT, config.max_positions))
    check_context(config, context)
    if stored and stored.ranges:
        check_within(source, stored.context, context)
    tokenizer = replace(
        adapter.files.tokenizer if adapter and adapter.files.has_tokenizer else files.tokenizer, rows=config.vocab_size
    )
    if tokenizer.backend.vocab_size > config.vocab_size:
        raise Refusal(
            f"The tokenizer has {len(tokenizer.backend)} tokens, but the model has only {config.vocab_size} rows."
        )
    return Opened(source, files, config, tokenizer, context, stored, adapter)


def check_within(source: Source, made_for: int, context: int) -> None:
    """Neither static ranges nor a compiled program hold beyond the context that they were made for."""
    if context > made_for:
        raise Refusal(
            f"{source} was made for a context of {made_for}. Lower --max_seq_len, or export it again with that one."
        )


def load_model(source: Source, context: int | None = None) -> Model:
    return open_checkpoint(source, context).load()


def take_weights(settings: dict[str, Any] | None, tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    if not settings:
        return {}
    method = settings["quant_method"]  # one that is not read was refused when the checkpoint was opened
    try:
        if method == "compressed-tensors":
            from runtime.checkpoint import compressed

            return compressed.take_weights(settings, tensors)
        if method == "torchao":
            from runtime.checkpoint import torchao_weights

            return torchao_weights.take_weights(tensors)
        return gptq.take_weights(settings, tensors)
    except KeyError as error:
        raise Refusal(f"This {method} checkpoint lacks {error.args[0]}.") from error


def assemble(config: ModelConfig, context: int, stored: layout.Weights) -> Decoder:
    """Every tensor must have its place, and every place its tensor."""
    with torch.device("meta"):
        decoder = Decoder(config, context)
    wanted, layers = decoder.state_dict(), weighted(decoder)
    state = layout.from_stored(config, stored, {name: layer.shape[0] for name, layer in layers.items()})
    if config.tied:  # either may be the one that is stored
        for present, twin in permutations(("embed_tokens.weight", "lm_head.weight")):
            if present in state:
                state.setdefault(twin, state[present])
    if missing := sorted(wanted.keys() - state.keys()):
        raise Refusal(f"The checkpoint lacks {missing[0]}, which config.json calls for.")
    floats = {}
    for name, value in state.items():
        tensor = value if isinstance(value, Tensor) else value.scales
        if name not in wanted:
            if name.endswith(".bias") and not tensor.any():  # AutoGPTQ gives every layer one
                continue
            raise Refusal(f"The checkpoint has {name}, for which config.json has no place.")
        if (shape := (value if isinstance(value, Tensor) else value.codes).shape) != wanted[name].shape:
            raise Refusal(f"{name} has shape {list(shape)}, but config.json says {list(wanted[name].shape)}.")
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise Refusal(f"{name} holds NaN or infinity. The checkpoint is damaged.")
        if isinstance(value, Tensor):
            floats[name] = value
        else:
            layers[name.removesuffix(".weight")].quantize(value)
    decoder.load_state_dict(floats, assign=True)
    return decoder.requires_grad_(False).eval()
