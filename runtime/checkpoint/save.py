"""Writes a model as a Hugging Face folder: a float one as it is, a quantized one with compressed-tensors."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runtime.checkpoint import drafts, layout, record, whereabouts
from runtime.checkpoint.load import FLOAT_COPY
from runtime.checkpoint.origin import load_origin
from runtime.model.config import ModelConfig
from runtime.model.layers import quantized_weights
from runtime.model.model import Model
from runtime.quantized.weights import QuantizedWeight
from runtime.system.errors import Refusal
from runtime.system.files import write_json

OUTDATED_KEYS = ("torch_dtype", "quantization_config", "tie_embedding")  # they describe the source's files, not ours
OLDER_KEYS = ("rope_scaling",)  # Transformers still reads these, under other names


def holds_text(value: Any) -> bool:
    return any(map(holds_text, value)) if isinstance(value, list) else isinstance(value, str | dict)


def public_settings(config: ModelConfig) -> dict[str, Any]:
    """The source's `config.json`, less any text that is not a setting of its model: trainers leave paths there."""
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(config.source["model_type"]).to_dict()
    settings = {*OLDER_KEYS, "layer_types", *(key for key in defaults if not key.startswith("_"))}
    kept = {key: value for key, value in config.source.items() if key in settings or not holds_text(value)}
    return {key: value for key, value in kept.items() if key not in OUTDATED_KEYS}


def save_model(model: Model, folder: Path, save_format: str = "packed") -> None:
    decoder = model.decoder
    quantized = quantized_weights(decoder)
    if any(weight.order is not None for weight in quantized.values()):
        raise Refusal("compressed-tensors cannot store the scattered groups of desc_act. Quantize the model again.")
    folder.mkdir(parents=True, exist_ok=True)
    if quantized and save_format == "fake":
        if (original := load_origin(model)) is None:
            raise Refusal("--save-format fake keeps the float weights, and this checkpoint's were not found.")
        save_model(original, folder / FLOAT_COPY)

    state = {**decoder.state_dict(), **{f"{name}.weight": weight for name, weight in quantized.items()}}
    stored = layout.to_stored(decoder.config, state)
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    config = public_settings(decoder.config) | {"dtype": "float32", "tie_word_embeddings": False}
    if quantized:
        from runtime.checkpoint import compressed  # slow to import

        weights = {name: value for name, value in stored.items() if isinstance(value, QuantizedWeight)}
        parts, config["quantization_config"] = compressed.put_weights(weights, save_format)
        tensors |= parts
        record.write(folder, model)
        if model.drafts:
            drafts.write(folder, model.drafts)
        for place in model.origin_places[:1]:
            whereabouts.remember(model.history.origin, place)
    # safetensors refuses tensors that share memory, as those of a tied head do
    tensors |= {name: tensor.clone() for name, tensor in tensors.items() if name.startswith("lm_head.")}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write to {folder}: {error}") from error
    write_json(folder / "config.json", config)
    model.tokenizer.save(folder)
