"""The phone's tokenizer file, in ExecuTorch's own C++ library, against Hugging Face's library on the source's file."""

import io
import itertools
import json
import random
from dataclasses import replace

import pytest
import sentencepiece
import transformers
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import tiny
from backends.qnn.stock_runner import WITHOUT_WINDOW_MASK
from eval.text import BUILT_IN
from export import llama
from export.checks import phone_tokenizer
from export.checks.tokenizer import ship_tokenizer
from runtime.checkpoint.load import load_model
from runtime.records.phone_text import PhoneText
from runtime.system.child import Child
from runtime.tokenizer.tokenizer import load_tokenizer

WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
FRAGMENTS = ["the", " and", " ", "   ", "\n", "\n\n", "\t", "é", "e\u0301", "안녕", "🙂", "123", "<", "!", "it's", "▁"]


def piece_model():
    proto = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=BUILT_IN, model_writer=proto, vocab_size=420, **options)
    return proto.getvalue()


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model as Transformers converts it, with Metaspace."""
    folder = tmp_path_factory.mktemp("pieces")
    (folder / "tokenizer.model").write_bytes(piece_model())
    return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).backend_tokenizer.to_str()


def byte_level(*steps, use_regex=False, add_prefix_space=False):
    core = Tokenizer(models.BPE())
    last = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train([str(BUILT_IN)], trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False))
    return core


def with_prepend(pieces):
    core = Tokenizer.from_str(json.dumps(json.loads(pieces) | {"pre_tokenizer": None}))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return core


def mistral(pieces):
    core = Tokenizer.from_str(pieces)
    core.add_special_tokens(["[INST]", "[/INST]"])
    return core, "[INST]", "</s>"


def llama_2(pieces):
    core = with_prepend(pieces)
    core.add_tokens([AddedToken("<tool>", normalized=True)])
    return core, "[INST]", "</s>"


def phi_3(pieces):
    core = with_prepend(pieces)
    core.add_special_tokens(["<|endoftext|>", *(AddedToken(name, rstrip=True) for name in ("<|user|>", "<|end|>"))])
    return core, "<|user|>", "<|end|>"


def gemma_3(pieces):
    content = json.loads(pieces) | {"pre_tokenizer": None}
    content["model"]["vocab"]["▁▁"] = len(content["model"]["vocab"])
    content["model"]["merges"].insert(0, ["▁", "▁"])
    content["decoder"]["decoders"] = [step for step in content["decoder"]["decoders"] if step["type"] != "Strip"]
    core = Tokenizer.from_str(json.dumps(content))
    core.normalizer = normalizers.Replace(" ", "▁")
    core.add_tokens([AddedToken(name, normalized=False) for name in ("▁▁", "\n\n")])
    core.add_special_tokens(["<eos>", "<start_of_turn>", "<end_of_turn>"])
    return core, "<start_of_turn>", "<end_of_turn>"


def qwen(_):
    core = byte_level(pre_tokenizers.Split(Regex(WORDS), "isolated"))
    core.normalizer = normalizers.NFC()
    core.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|box_end|>"])
    core.add_tokens(["<think>", "café"])
    return core, "<|im_start|>", "<|im_end|>"


def llama_3(_):
    core = byte_level(pre_tokenizers.Split(Regex(WORDS), "isolated"))
    core.add_special_tokens(["<s>", "<|end_of_text|>", "<|end_header_id|>", "<|eot_id|>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    return core, "<|end_header_id|>", "<|eot_id|>"


def smollm_2(_):
    core = byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True)
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return core, "<|im_start|>", "<|im_end|>"


def phi_4(_):
    core = byte_level(pre_tokenizers.Split(Regex(WORDS), "removed", invert=True))
    core.add_special_tokens([AddedToken(name, lstrip=True, rstrip=True) for name in ("<|im_start|>", "<|im_end|>")])
    return core, "<|im_start|>", "<|im_end|>"


def prefix_space(_):
    core = byte_level(use_regex=True, add_prefix_space=True)
    core.add_special_tokens(["<|a|>", "<|b|>"])
    return core, "<|a|>", "<|b|>"


def write_source(folder, core, opening, closing):
    folder.mkdir()
    core.save(str(folder / "tokenizer.json"))
    turns = "{% for m in messages %}" + opening + "{{ m.role }}\n{{ m.content }}" + closing + "\n{% endfor %}"
    (folder / "chat_template.jinja").write_text("{{ bos_token }}" + turns)
    return load_tokenizer(folder)


def native(path):
    library = CppHFTokenizer()
    library.load(str(path))
    return library


def streamed(library, ids):
    text = b""
    for token in ids:
        try:
            text += library.decode(token).encode()
        except UnicodeDecodeError as error:
            text += error.object
    return text.decode(errors="replace")


def qualcomm_stops(library, name):
    return {library.eos_tok(), library.encode(name, 0, 0)[0]}


@pytest.mark.parametrize("text_runner", [True, False])
@pytest.mark.parametrize(
    ("family", "version"),
    [
        (mistral, "llama3"),
        (llama_2, "llama3"),
        (phi_3, "phi_4_mini"),
        (gemma_3, "gemma"),
        (qwen, "smollm2_135m"),
        (llama_3, "llama3"),
        (smollm_2, "smollm2_135m"),
        (phi_4, "smollm2_135m"),
        (prefix_space, "llama3"),
    ],
)
def test_the_phone_reads_writes_and_stops_as_the_source_does(pieces, tmp_path, family, version, text_runner):
    core, opening, closing = family(pieces)
    tokenizer = write_source(tmp_path / "source", core, opening, closing)
    shipped = ship_tokenizer(tokenizer, tmp_path / "out", None if text_runner else WITHOUT_WINDOW_MASK)
    assert shipped.gaps() == [] and shipped.tokenizer_file == "tokenizer.json"

    library, rng = native(tmp_path / "out" / "tokenizer.json"), random.Random(0)
    added = [token.content for token in core.get_added_tokens_decoder().values()]
    for _ in range(150):
        text = "".join(rng.choices(FRAGMENTS + added, k=6))
        ids = core.encode(text, add_special_tokens=False).ids
        assert library.encode(text, 0, 0) == ids, text
        if "café" not in text:  # Hugging Face's own decoder takes that added token's é for a byte
            assert streamed(library, ids).lstrip(" ") == core.decode(ids, skip_special_tokens=False).lstrip(" "), text

    if text_runner:
        assert library.vocab_size() == core.get_vocab_size()
        assert library.encode("the", 1, 0) == core.encode("the").ids
    else:
        text_ids = set(range(core.get_vocab_size())) - set(core.get_added_tokens_decoder())
        android = qualcomm_stops(library, "<|eot_id|>")
        assert core.token_to_id(closing) in android and not android & text_ids
        assert (shipped.runner_version, shipped.android_module) == (version, True)


@pytest.mark.parametrize(("family", "adds_bos"), [(llama_3, True), (mistral, False), (qwen, False)])
def test_a_runner_that_always_asks_for_bos_can_be_given_the_checked_chat(pieces, tmp_path, family, adds_bos):
    core, *markers = family(pieces)
    tokenizer = write_source(tmp_path / "source", core, "", markers[1])
    assert ship_tokenizer(tokenizer, tmp_path / "out", WITHOUT_WINDOW_MASK).runner_adds_bos == adds_bos
    chat = tokenizer.render_chat([{"role": "user", "content": "Hi"}])
    prompt = chat.removeprefix("<s>") if adds_bos else chat
    ids = native(tmp_path / "out" / "tokenizer.json").encode(prompt, 1, 0)
    assert ids == core.encode(chat, add_special_tokens=False).ids


@pytest.mark.parametrize(("context", "version"), [(64, "gemma3"), (12, "llama3")])
def test_a_window_shorter_than_the_context_gets_the_version_that_passes_its_mask(tmp_path, context, version):
    model = load_model(str(tiny.write_checkpoint(tmp_path / "model", "mistral", sliding_window=12)), context)
    shipped = ship_tokenizer(model.tokenizer, tmp_path, tiny.settings().target.runner_settings(model.decoder))
    assert (shipped.runner_version, shipped.android_module, shipped.gaps()) == (version, version == "llama3", [])
    name = {"gemma3": "<end_of_turn>", "llama3": "<|eot_id|>"}[version]
    assert qualcomm_stops(native(tmp_path / "tokenizer.json"), name) == set(shipped.runner_stop_tokens) == {0, 3}
    assert version in dict(shipped.rows(text_runner=False))["Stock runner"]


def test_a_token_without_a_row_is_not_shipped(pieces, tmp_path):
    core, *markers = gemma_3(pieces)
    rows = core.get_vocab_size()
    core.add_special_tokens(["<image_soft_token>"])
    tokenizer = replace(write_source(tmp_path / "source", core, *markers), rows=rows)
    assert ship_tokenizer(tokenizer, tmp_path / "out", None).gaps() == []
    assert native(tmp_path / "out" / "tokenizer.json").vocab_size() == rows


@pytest.mark.parametrize(
    ("part", "fault", "gap"),
    [
        ("nfc_steps", lambda: [{"type": "NFC"}], "other ids"),
        ("phone_decoders", lambda steps: [], "decodes"),
        ("hints_at_eos", lambda token: False, "ordinary token 0"),
    ],
)
def test_the_proof_finds_a_wrong_file(tmp_path, monkeypatch, part, fault, gap):
    core, *markers = qwen(None)
    monkeypatch.setattr(phone_tokenizer, part, fault)
    (found,) = ship_tokenizer(
        write_source(tmp_path / "source", core, *markers), tmp_path / "out", WITHOUT_WINDOW_MASK
    ).gaps()
    assert gap in found


def test_a_tokenizer_that_the_phone_cannot_load_is_a_gap(tmp_path):
    core, *markers = smollm_2(None)
    core.normalizer = normalizers.Lowercase()
    (gap,) = ship_tokenizer(write_source(tmp_path / "source", core, *markers), tmp_path / "out", None).gaps()
    assert "cannot load" in gap


def test_a_bundle_of_format_1_was_not_tried_on_chats():
    old = PhoneText(tokenizer_file="tokenizer.model", tokenizer_mismatch=None, runner_version="llama2")
    assert "not tried on chats" in old.gaps()[0] and "llama2" not in str(old.rows(text_runner=False))


def test_the_stock_runner_prints_bytes_and_stops_at_a_token_that_sentencepiece_lacks(
    pieces, tmp_path, command, monkeypatch, request
):
    core, opening, closing = phi_3(pieces)
    source, out = tmp_path / "source", tmp_path / "out"
    write_source(source, core, opening, closing)
    (source / "tokenizer.model").write_bytes(piece_model())
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.set_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=core.get_vocab_size(), **sizes))
    chain = [core.token_to_id(name) for name in (opening, "▁the", "<0x09>", closing, "▁a")]
    for before, after in itertools.pairwise(chain):  # each token calls for the next, by a wide margin
        row = model.model.embed_tokens.weight[before]
        row *= 50
        model.lm_head.weight[after] = 3 * row / row.norm()
    model.save_pretrained(source)
    flags = "-qmode", "8da8w", "--effort", "none", "--max_seq_len", 32, "--limit", 1
    assert command(llama, "--model", source, *flags, "-o", out)[0] == 0

    shipped = out / json.loads((out / "manifest.json").read_text())["target"]["tokenizer_file"]
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[2] / "backends"))
    with Child("runner") as child:
        assert child.call("stock_runner:generate", out / "model.pte", shipped, opening, 12) == " the\t<|end|>"
    assert json.loads((out / "quantized" / "tokenizer.json").read_text()) == json.loads(core.to_str())
