"""Tiny checkpoints, written by Transformers, with logits peaked enough that a fault shows."""

import json
from contextlib import contextmanager

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from export import api, transforms
from export.recipe.settings import Settings
from runtime.model.model import fork

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|done|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TOKENS = 256 + len(SPECIAL)
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
DELTA_NET |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
RECURRENT = {
    "lfm2": {"family": "lfm2", "layer_types": ["conv", "full_attention"], "conv_bias": True, "block_multiple_of": 32},
    "qwen3.5": {"family": "qwen3_5_text", **DELTA_NET},
}
GEMMA_4 = {"family": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA_4 |= {"layer_types": WINDOWED["layer_types"] * 2, "sliding_window": 12, "global_head_dim": 64}
GEMMA_4 |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": TOKENS, "final_logit_softcapping": 8.0}
# The lead, in nats, that a greedy token needs before a test may expect it from two engines, or on every processor.
CLEAR_MARGIN = 2.0  # where either side rounds its activations, or computes in bfloat16
FLOAT_MARGIN = 0.005  # where both compute in float32, and so agree within 0.0001
SINKS = (0, 17)  # BOS, and a full stop
ECHO_LAGS = (2, 13)  # how far back each layer of the echo model looks
ECHO_LETTERS, FIRST_LETTER = 32, 64  # it writes only these ids, which are plain ASCII
ECHO_PROMPT = "Sphinx of black quartz, judge my vow"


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
            elif "A_log" in name:  # from heads that take hundreds of tokens to forget, to those that forget at once
                parameter.copy_(torch.linspace(-6, 2, len(parameter)))
            elif "bias" in name:
                parameter.normal_(std=0.3)
            else:
                gain = 2.5 if "lm_head" in name or "embed" in name else 1.3 if "self_attn" in name else 0.8
                parameter.normal_(std=gain * parameter.shape[1] ** -0.5)
        if family == "gemma4_text":  # its scores have no factor but these gains
            for layer in model.model.layers:
                layer.layer_scalar.uniform_(0.5, 1.5)
                layer.self_attn.q_norm.weight.mul_(0.15)
        if printable:
            model.lm_head.weight[: len(SPECIAL)] = model.lm_head.weight[len(SPECIAL) + 94 :] = 0
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer(bos, chat).save_pretrained(folder)
    return folder


@contextmanager
def editing(folder):
    """A checkpoint's model, as Transformers holds it. What is changed in it is saved."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        yield model
    model.save_pretrained(folder)


def correlate(module):
    """Gives each matrix a few strong directions and many weak ones, as after training. The solvers' gains need that."""
    for matrix in (parameter for parameter in module.parameters() if parameter.ndim == 2):
        left, strengths, right = torch.linalg.svd(matrix, full_matrices=False)
        falling = torch.logspace(0, -2, len(strengths))
        matrix.copy_(left * (falling * strengths.norm() / falling.norm()) @ right)


def write_correlated(folder, seed=0):
    with editing(write_checkpoint(folder, seed=seed)) as model:
        correlate(model)
    return folder


def write_with_sinks(folder, size, family="llama", layers=3, **overrides):
    """Its first MLP has a channel of about `size` on the tokens SINKS, wherever they stand, and of 0 on others."""
    write_checkpoint(folder, family, num_hidden_layers=layers, **overrides)
    with editing(folder) as model:
        table, first = model.model.embed_tokens.weight, model.model.layers[0]
        table[:, 0] = 0
        table[list(SINKS), 0] = table.norm(dim=1).mean()
        first.self_attn.o_proj.weight[0] = 0
        for reader in (first.mlp.gate_proj, first.mlp.up_proj):
            reader.weight[5] = 0
            reader.weight[5, 0] = size**0.5 / 4
    return folder


def write_with_key_bias(folder, size):
    """A Qwen2 whose keys have a bias of about `size` in the pairs that turn slowest, as real ones do."""
    write_checkpoint(folder, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    with editing(folder) as model:
        for layer in model.model.layers:
            slowest = layer.self_attn.k_proj.bias.view(-1, 16)[:, -3:]
            slowest += size * (1 + torch.rand_like(slowest)) / 2 * torch.randn_like(slowest).sign()
    return folder


def write_echo(folder):
    """A Llama for tests that compare greedy tokens, since random weights give near ties. It writes `echo`'s text.

    The stream has three slots for a letter. The embedding fills the first. Each layer attends to one earlier position,
    through RoPE alone, and copies that position's letter into the next slot. The head reads the last. So every token
    wins clearly, and a wrong position or a wrong entry in either layer's cache gives another token.
    """
    rope = {"rope_type": "default", "rope_theta": 10.0}  # all pairs turn fast, so neighbouring positions differ
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": ECHO_LETTERS}
    write_checkpoint(folder, hidden_size=4 * ECHO_LETTERS, attention_bias=True, rope_parameters=rope, **heads)
    slots = torch.eye(4 * ECHO_LETTERS).split(ECHO_LETTERS)
    with editing(folder) as model:
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.fill_(1)
            else:
                parameter.mul_(0.02)  # a little noise is left everywhere
        model.model.embed_tokens.weight += slots[0][torch.arange(TOKENS) % ECHO_LETTERS]
        for index, lag in enumerate(ECHO_LAGS):
            attention, angles = model.model.layers[index].self_attn, -lag * model.model.rotary_emb.inv_freq
            attention.q_proj.bias += 5 * torch.cat([angles.cos(), angles.sin()]).repeat(2)
            attention.k_proj.bias += 5 * torch.cat([torch.ones_like(angles), torch.zeros_like(angles)]).repeat(2)
            attention.v_proj.weight += slots[index].repeat(2, 1) / 3
            attention.o_proj.weight += slots[index + 1].T.repeat(1, 2) / 6
        model.lm_head.weight[FIRST_LETTER : FIRST_LETTER + ECHO_LETTERS] += 2 * slots[2].roll(1, 0)
    return folder


def write_echo_bundle(folder, **options):
    """The echo model, exported into `folder`/out with a context of 160."""
    recipe = api.Recipe(**{"effort": "quick", "calibration_samples": 16, "limit": 1, "max_kl": 1} | options)
    api.lower(api.quantize(api.load(write_echo(folder / "float"), 160), recipe), folder / "out", recipe)
    return folder / "out"


def echo(prompt, count):
    """The echo model's next `count` tokens. Each is the letter after the one that stands 16 places before it."""
    tokens, distance = list(prompt), sum(ECHO_LAGS) + 1
    assert len(tokens) >= distance
    for _ in range(count):
        tokens.append(FIRST_LETTER + (tokens[-distance] + 1) % ECHO_LETTERS)
    return tokens[len(prompt) :]


def margin(decoder, prompt, answer):
    """The least lead, in nats, of a token of `answer` over every other."""
    logits = decoder(torch.tensor([[*prompt, *answer[:-1]]], device=decoder.device))[0, -len(answer) :, :TOKENS].cpu()
    chosen = torch.tensor(answer)[:, None]
    return (logits.gather(1, chosen) - logits.scatter(1, chosen, -torch.inf)).min().item()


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


def settings(**options):
    """What the stages are given for such a recipe."""
    return Settings.of(api.Recipe(**options)).quantize


def transformed(decoder, seed=0):
    """The whole of the rewritten model, and what was done to it."""
    exact = transforms.Transformed(decoder, transforms.choose(decoder, random_tokens(2, 16), seed))
    whole = fork(decoder)
    whole.layers, whole.norm = torch.nn.ModuleList(map(exact.block, range(len(whole.layers)))), exact.norm
    whole.embed_tokens.assign(exact.embedding())
    whole.lm_head.assign(exact.head())
    return whole, exact.steps


def kl_from(source, model, texts=8):
    """Mean KL from the float checkpoint, as Transformers runs it, over the tokenizer's rows."""
    tokens = random_tokens(texts, model.decoder.context, seed=99)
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


def runner_result(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])
