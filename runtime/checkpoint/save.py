"""Writes a model as a Hugging Face folder: a float one as it is, a quantized one with compressed-tensors."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from runtime.checkpoint import layout, record
from runtime.checkpoint.load import FLOAT_COPY, load_origin
from runtime.errors import Refusal
from runtime.files import write_json
from runtime.layers import quantized_weights
from runtime.model import Model
from runtime.weights import QuantizedWeight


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
    config = {key: value for key, value in decoder.config.source.items() if key not in ("torch_dtype", "auto_map")}
    config |= {"dtype": "float32", "tie_word_embeddings": False}
    config.pop("quantization_config", None)
    if quantized:
        from runtime.checkpoint import compressed  # slow to import

        weights = {name: value for name, value in stored.items() if isinstance(value, QuantizedWeight)}
        parts, config["quantization_config"] = compressed.put_weights(weights, save_format)
        tensors |= parts
        record.write(folder, model)
    if "lm_head.weight" in tensors:  # safetensors refuses tensors that share memory, as a tied head does
        tensors["lm_head.weight"] = tensors["lm_head.weight"].clone()
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write to {folder}: {error}") from error
    write_json(folder / "config.json", config)
    model.tokenizer.save(folder)
