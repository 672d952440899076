"""Random weights in the shapes of real models, for timing where the real ones are not at hand."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from runtime.model.config import parse_config
from runtime.model.decoder import Decoder

KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {  # the values of KEYS, then the vocabulary
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "small": (256, 768, 4, 4, 2, 2048),
}


def settings(shape):
    sizes = dict(zip((*KEYS, "vocab_size"), SHAPES[shape], strict=True))
    return {"model_type": "llama", "max_position_embeddings": 8192} | sizes


def write_checkpoint(shape, folder, device, layers=None, vocabulary=None):
    """In bfloat16, with a tokenizer of bytes that has a token for every row."""
    config, generator = settings(shape), torch.Generator(device).manual_seed(0)
    config |= {key: size for key, size in (("num_hidden_layers", layers), ("vocab_size", vocabulary)) if size}
    with torch.device("meta"):
        places = Decoder(parse_config(config), 8).state_dict()
    tensors = {}
    for name, place in places.items():
        values = torch.randn(place.shape, device=device, generator=generator)
        values = values * place.shape[1] ** -0.5 if place.ndim == 2 else 1 + values / 10
        tensors[name if "lm_head" in name else f"model.{name}"] = values.bfloat16().cpu()
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{index}>" for index in range(len(tokens), config["vocab_size"])]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return folder
