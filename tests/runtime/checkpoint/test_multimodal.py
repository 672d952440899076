"""The text model inside a multimodal checkpoint, against Transformers' whole model on text."""

import json

import pytest
import torch
import transformers

import tiny
from export import api, llama

TOKENS = tiny.random_tokens(1, 24)
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
WRAPPERS = {
    "gemma3": ({"family": "gemma3_text", **tiny.WINDOWED}, VISION),
    "gemma4": (tiny.GEMMA_4 | {"pad_token_id": 0}, None),
    "mistral3": ({"family": "mistral", "tie_word_embeddings": True}, VISION | {"head_dim": 8}),
    "smolvlm": ({}, VISION),
    "idefics3": ({}, VISION),
    "qwen3_5": ({**tiny.RECURRENT["qwen3.5"], "rope_parameters": MROPE}, QWEN_VISION),
    "lfm2_vl": (tiny.RECURRENT["lfm2"], VISION),
}
PARTS_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{% for part in m.content %}{% if part.type == 'text' %}"
    "{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}{% endfor %}<|done|>{% endfor %}"
)


def write(folder, wrapper, **saving):
    text, vision = WRAPPERS[wrapper]
    inner = json.loads((tiny.write_checkpoint(folder / "text", **text) / "config.json").read_text())
    config = transformers.AutoConfig.for_model(wrapper, text_config=inner, vision_config=vision, pad_token_id=None)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder / "whole", **saving)
    tiny.byte_tokenizer(chat=False).save_pretrained(folder / "whole")
    return model


@pytest.mark.parametrize("older_names", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_it_gives_the_whole_models_logits_on_text(tmp_path, wrapper, older_names):
    expected = write(tmp_path, wrapper, save_original_format=older_names)(input_ids=TOKENS).logits
    model = api.load(tmp_path / "whole")
    torch.testing.assert_close(model.decoder(TOKENS), expected, atol=2e-4, rtol=0)
    assert 3 in model.tokenizer.stop_ids


def test_an_export_says_what_is_left_out_and_uses_the_processors_template(tmp_path, command):
    write(tmp_path, "smolvlm")
    (tmp_path / "whole" / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_TEMPLATE}))
    flags = "-qmode", "int8", "--effort", "none", "--max_seq_len", 64
    status, _, errors = command(llama, "--model", tmp_path / "whole", "-o", tmp_path / "out", *flags)
    assert status == 0 and "vision and audio parts are left out" in errors
    chat = api.load(tmp_path / "out").tokenizer.render_chat([{"role": "user", "content": "Hi"}])
    assert chat == "<|turn|>user\nHi<|done|>"
