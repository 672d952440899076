"""Random weights in the shapes of real models, for timing where the real ones are not at hand.

python -m benchmarks.shapes SHAPE FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from runtime.checkpoint.layout import LAST_GAIN, to_stored
from runtime.model.config import parse_config
from runtime.model.decoder import Decoder

KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SHAPES = {  # the values of KEYS, then the vocabulary
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "small": (256, 768, 4, 4, 2, 2048),
    "gemma-3-270m": (640, 2048, 18, 4, 1, 262144),
    "lfm2-350m": (1024, 6656, 16, 16, 8, 65536),
    "qwen3.5-0.8b": (1024, 3584, 24, 8, 2, 248320),
    "gemma-4-e2b": (1536, 6144, 35, 8, 1, 262144),
}
FAMILIES = {  # the settings of those that are not Llamas
    "gemma-3-270m": {"model_type": "gemma3_text", "sliding_window": 512},
    "lfm2-350m": {"model_type": "lfm2", "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "qwen3.5-0.8b": {"model_type": "qwen3_5_text", "linear_num_value_heads": 16, "tie_word_embeddings": True},
    "gemma-4-e2b": {
        "model_type": "gemma4_text",
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
}


def settings(shape):
    sizes = dict(zip((*KEYS, "vocab_size"), SHAPES[shape], strict=True))
    return {"model_type": "llama", "max_position_embeddings": 8192} | sizes | FAMILIES.get(shape, {})


def random_tensor(name, shape, config, generator):
    values = torch.empty(shape, dtype=torch.bfloat16, device=generator.device).normal_(generator=generator)
    if values.ndim > 1:
        return values.mul_(shape[-1] ** -0.5).cpu()
    if name.endswith("q_norm.weight") and config.family.unscaled_scores:
        return (1 + values.cpu() / 10) * shape[0] ** -0.5
    usual = -4 if name.endswith("A_log") else 1 / config.logits_divisor if name == LAST_GAIN else 1
    return (1 + values.cpu() / 10) * usual


def write_checkpoint(shape, folder, device, layers=None, vocabulary=None):
    """In bfloat16, with a tokenizer of bytes that has a token for every row."""
    config, generator = settings(shape), torch.Generator(device).manual_seed(0)
    config |= {key: size for key, size in (("num_hidden_layers", layers), ("vocab_size", vocabulary)) if size}
    architecture = parse_config(config)
    with torch.device("meta"):
        places = Decoder(architecture, 8).state_dict()
    if architecture.tied:
        del places["lm_head.weight"]
    state = {name: random_tensor(name, place.shape, architecture, generator) for name, place in places.items()}
    tensors = to_stored(architecture, state)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    tokens = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"<{index}>" for index in range(len(tokens), config["vocab_size"])]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return folder


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], Path(sys.argv[2]), "cpu")
