"""Builds a decoder from a float or quantized checkpoint."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runtime import defaults
from runtime.checkpoint import gptq, layout, record
from runtime.checkpoint.hub import HubCheckpoint
from runtime.checkpoint.meta import MetaCheckpoint
from runtime.config import ModelConfig, parse_config
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.layers import weighted
from runtime.model import Model
from runtime.source import MetaFiles, Source, canonical, from_json
from runtime.weights import QuantizedWeight

Checkpoint = HubCheckpoint | MetaCheckpoint
FLOAT_COPY = "float"  # the folder in which a `fake` checkpoint keeps its float model


def open_checkpoint(source: Source) -> Checkpoint:
    return MetaCheckpoint(source) if isinstance(source, MetaFiles) else HubCheckpoint(source)


def choose_context(checkpoint: Checkpoint, wanted: int | None) -> int:
    """The length asked for; else that which stored ranges hold for; else the default."""
    longest = parse_config(checkpoint.settings).max_positions
    if wanted and wanted > longest:
        raise Refusal(f"This model takes at most {longest} positions. Lower --max_seq_len to that.")
    return wanted or record.calibrated_context(checkpoint.folder) or min(defaults.CONTEXT, longest)


def load_model(source: Source, context: int | None = None, opened: Checkpoint | None = None) -> Model:
    """Open a model that computes in float32 on the CPU, for sequences of up to `context` tokens."""
    checkpoint = opened or open_checkpoint(source)
    config, context = parse_config(checkpoint.settings), choose_context(checkpoint, context)
    tokenizer = replace(checkpoint.tokenizer, rows=config.vocab_size)
    if tokenizer.backend.vocab_size > config.vocab_size:
        raise Refusal(
            f"The tokenizer has {len(checkpoint.tokenizer)} tokens, but the model has only {config.vocab_size} rows."
        )
    tensors = checkpoint.tensors()
    weights = take_weights(checkpoint.settings.get("quantization_config"), tensors)
    decoder = assemble(config, context, layout.from_stored(config, {**tensors, **weights}))
    if not (made := record.read(checkpoint.folder)):
        return Model(decoder, tokenizer, canonical(source))
    record.restore_ranges(made, decoder, len(tokenizer))
    copy = checkpoint.folder and checkpoint.folder / FLOAT_COPY
    origin = canonical(str(copy)) if copy and copy.is_dir() else from_json(made["origin"])
    return Model(decoder, tokenizer, origin, made["history"])


def load_origin(model: Model) -> Model | None:
    """The checkpoint that this model was made from, read afresh. None if it has moved or changed its shape."""
    try:
        original = load_model(model.origin, model.decoder.context) if model.origin else None
    except Refusal:
        return None
    shapes = [replace(each.decoder.config, tied=False) for each in (model, original) if each]
    return original if shapes[0] == shapes[-1] else None


def take_weights(settings: dict[str, Any] | None, tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    if not settings:
        return {}
    method = settings.get("quant_method")
    try:
        if method in ("gptq", "auto-round"):
            return gptq.take_weights(settings, tensors)
        if method == "compressed-tensors":
            from runtime.checkpoint import compressed

            return compressed.take_weights(settings, tensors)
    except KeyError as error:
        raise Refusal(f"This {method} checkpoint lacks {error.args[0]}.") from error
    raise Refusal(f"config.json has quant_method {method!r}; supported: compressed-tensors, gptq, auto-round.")


def assemble(config: ModelConfig, context: int, state: layout.State) -> Decoder:
    """Every tensor must have its place, and every place its tensor."""
    with torch.device("meta"):
        decoder = Decoder(config, context)
    wanted, layers = decoder.state_dict(), weighted(decoder)
    if config.tied and "embed_tokens.weight" in state:
        state.setdefault("lm_head.weight", state["embed_tokens.weight"])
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
