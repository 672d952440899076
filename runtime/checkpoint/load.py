"""Builds a decoder from a float or quantized checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from runtime.checkpoint.source import canonical, locate
from runtime.checkpoint.tensors import read_tensors
from runtime.config import ModelConfig, parse_config
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.files import read_json
from runtime.layers import weighted
from runtime.model import Model
from runtime.tokenizer import load_tokenizer
from runtime.weights import QuantizedWeight


def load_config(folder: Path) -> ModelConfig:
    if not (folder / "config.json").exists():
        raise Refusal(f"{folder} has no config.json, so it is not a Hugging Face checkpoint.")
    return parse_config(read_json(folder / "config.json"))


def check_context(config: ModelConfig, context: int) -> None:
    if context > config.max_positions:
        raise Refusal(f"This model takes at most {config.max_positions} positions. Lower --max_seq_len to that.")


def load_model(source: str, context: int) -> Model:
    """Open a hub id or folder, in float32, for sequences of up to `context` tokens."""
    folder = locate(source, weights=False)
    config, tokenizer = load_config(folder), load_tokenizer(folder)
    check_context(config, context)
    if len(tokenizer) > config.vocab_size:
        raise Refusal(f"The tokenizer has {len(tokenizer)} tokens, but the model has only {config.vocab_size} rows.")
    tensors = read_tensors(locate(source))
    if "quantization_config" not in config.source:
        return Model(assemble(config, context, tensors, {}), tokenizer, canonical(source))

    from runtime.checkpoint import compressed, record

    decoder = assemble(config, context, tensors, compressed.take_weights(config, tensors))
    made = record.read(folder)
    record.restore_ranges(made, decoder, len(tokenizer))
    return Model(decoder, tokenizer, made.get("origin"), made.get("history", {}))


def assemble(
    config: ModelConfig, context: int, tensors: dict[str, Tensor], quantized: dict[str, QuantizedWeight]
) -> Decoder:
    """Every tensor must have its place, and every place its tensor."""
    with torch.device("meta"):
        decoder = Decoder(config, context)
    layers = weighted(decoder)
    for name, weight in quantized.items():
        if name not in layers or weight.codes.shape != layers[name].shape:
            raise Refusal(f"The checkpoint's {name} does not fit the model in config.json.")
        layers[name].quantize(weight)
    state = {name: tensor.float() for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tied and "embed_tokens.weight" in state and "lm_head" not in quantized:
        state.setdefault("lm_head.weight", state["embed_tokens.weight"])
    wanted = decoder.state_dict()
    if missing := sorted(wanted.keys() - state.keys()):
        raise Refusal(f"The checkpoint lacks {missing[0]}, which config.json calls for.")
    if extra := sorted(state.keys() - wanted.keys()):
        raise Refusal(f"The checkpoint has {extra[0]}, for which config.json has no place.")
    for name, tensor in state.items():
        if tensor.shape != wanted[name].shape:
            raise Refusal(f"{name} has shape {list(tensor.shape)}, but config.json says {list(wanted[name].shape)}.")
        if not tensor.sum().isfinite():
            raise Refusal(f"{name} holds NaN or infinity. The checkpoint is damaged.")
    decoder.load_state_dict(state, assign=True)
    return decoder.requires_grad_(False).eval()
