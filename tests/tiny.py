"""Tiny checkpoints, written by Transformers, with logits peaked enough that a fault shows."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from export import api, transforms
from runtime.model import fork

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|done|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TOKENS = 256 + len(SPECIAL)
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


def byte_tokenizer(bos=True, chat=True):
    vocabulary = {token: index for index, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=bos,
        chat_template=TEMPLATE if chat else None,
    )


def write_checkpoint(
    folder, family="llama", seed=0, bos=True, chat=True, dtype=torch.float32, printable=False, **overrides
):
    """With `printable`, the model's greedy text is plain ASCII, and never stops."""
    settings = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": TOKENS,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": [1, 3],
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(torch.randn_like(parameter) * 0.25)
            elif "bias" in name:
                parameter.normal_(std=0.3)
            else:
                gain = 2.5 if "lm_head" in name or "embed" in name else 1.3 if "self_attn" in name else 0.8
                parameter.normal_(std=gain * parameter.shape[1] ** -0.5)
        if printable:
            model.lm_head.weight[: len(SPECIAL)] = model.lm_head.weight[len(SPECIAL) + 94 :] = 0
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer(bos, chat).save_pretrained(folder)
    return folder


def transformers_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(tokens).logits


def random_tokens(*shape, seed=0):
    return torch.randint(len(SPECIAL), TOKENS, shape, generator=torch.Generator().manual_seed(seed))


def write_tasks(folder, count=6):
    """lm-eval tasks over local data, one of each output type."""
    for split in ("train", "test"):
        rows = [
            {"q": f"{split} {n}", "label": n % 2, "page": f"Page {n} says {'more and ' * 9 * n}ends."}
            for n in range(count)
        ]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "training_split": "train",
            "doc_to_text": "{{q}}?",
            "doc_to_choice": ["no", "yes"],
            "doc_to_target": "label",
            "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
        },
        "rolling": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "page",
            "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
        },
        "writing": {
            "output_type": "generate_until",
            "doc_to_text": "{{q}}:",
            "doc_to_target": "q",
            "generation_kwargs": {"until": ["e"], "max_gen_toks": 12, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": files}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))


def quantized(source, context=64, **options):
    """A model through the quantizer, with little calibration."""
    recipe = api.Recipe(model=str(source), **{"effort": "quick", "calibration_samples": 16} | options)
    return api.quantize(api.load(source, context), recipe)


def transformed(decoder, seed=0):
    """The whole of the rewritten model, and what was done to it."""
    exact = transforms.Transformed(decoder, transforms.choose(decoder, random_tokens(2, 16), seed))
    whole = fork(decoder)
    whole.layers, whole.norm = torch.nn.ModuleList(map(exact.block, range(len(whole.layers)))), exact.norm
    whole.embed_tokens.assign(exact.embedding())
    whole.lm_head.assign(exact.head())
    return whole, exact.steps


def kl_from(source, model):
    """Mean KL from the float checkpoint, as Transformers runs it, over the tokenizer's rows."""
    tokens = random_tokens(8, model.decoder.context, seed=99)
    p, q = (x[..., :TOKENS].log_softmax(-1) for x in (transformers_logits(source, tokens), model.decoder(tokens)))
    return torch.nn.functional.kl_div(q, p, log_target=True, reduction="sum").item() / tokens.numel()


def as_meta(state, head_dim):
    """A Llama state dict as Meta stores it."""
    names = {"self_attn.q_proj": "attention.wq", "self_attn.k_proj": "attention.wk", "self_attn.v_proj": "attention.wv"}
    names |= {
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
    }
    names |= {"mlp.up_proj": "feed_forward.w3", "input_layernorm": "attention_norm", "model.": ""}
    names |= {"post_attention_layernorm": "ffn_norm", "embed_tokens": "tok_embeddings", "lm_head": "output"}
    converted = {}
    for name, tensor in ({"lm_head.weight": state["model.embed_tokens.weight"]} | state).items():
        if "q_proj" in name or "k_proj" in name:
            first, second = tensor.view(-1, head_dim, tensor.shape[1]).chunk(2, 1)
            tensor = torch.stack([first, second], 2).reshape(tensor.shape)
        for theirs, meta in names.items():
            name = name.replace(theirs, meta)
        converted[name] = tensor
    return converted
