"""The files that people have: Meta's and llama2.c's checkpoints, pickles, shards, and lone tokenizers."""

import base64
import json
import os

import pytest
import sentencepiece
import tiktoken
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from eval.text import BUILT_IN
from export import api
from export import llama as cli
from export.recipe.settings import Settings
from runtime.checkpoint.meta import rope_factor
from runtime.decoding.loop import stream
from runtime.tokenizer.single_file import load_tokenizer_file
from runtime.tokenizer.tokenizer import load_tokenizer

TOKENS = tiny.random_tokens(2, 48)
PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-6,
    "vocab_size": -1,
    "multiple_of": 32,
}
SAMPLES = ["Hello there, world.", "Two  spaces\nand a new line", "é 漢字 🙂 12345", "def f(x):\n\treturn x"]


def write_meta(source, folder, shards=1, embedding_axis=0, **params):
    folder.mkdir()
    state = tiny.as_meta(load_file(source / "model.safetensors"), head_dim=16)
    for shard in range(shards):
        part = {}
        for name, tensor in state.items():
            axis = embedding_axis if "tok_" in name else 1 if ".wo." in name or ".w2." in name else 0
            part[name] = tensor if "norm" in name else tensor.chunk(shards, axis)[shard].clone()
        torch.save(part | {"rope.freqs": torch.ones(8)}, folder / f"consolidated.{shard:02}.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    return api.MetaFiles(
        str(folder / "consolidated.00.pth"), str(source / "tokenizer.json"), str(folder / "params.json")
    )


def assert_same(source, folder):
    expected = tiny.transformers_logits(folder, TOKENS)
    torch.testing.assert_close(api.load(source, 64).decoder(TOKENS), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("plain"), head_dim=16)


@pytest.mark.parametrize(("shards", "axis"), [(1, 0), (2, 0), (2, 1)])
def test_metas_format_with_its_shards(plain, tmp_path, shards, axis):
    assert_same(write_meta(plain, tmp_path / "meta", shards, axis), plain)


@pytest.mark.parametrize(("tied", "factor"), [(True, 32.0), (False, 8.0)])
def test_the_rope_factor_that_params_json_leaves_out(tmp_path, tied, factor):
    rope = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
    settings = {"tie_word_embeddings": tied, "rope_parameters": rope, "max_position_embeddings": 131072}
    folder = tiny.write_checkpoint(tmp_path / "hub", head_dim=16, **settings)
    files = write_meta(folder, tmp_path / "meta", use_scaled_rope=True, rope_theta=5e5)
    if not tied:  # neither its sizes nor its head show the factor
        with pytest.raises(api.Refusal, match="rope_scale_factor"):
            api.load(files)
        files = write_meta(folder, tmp_path / "told", use_scaled_rope=True, rope_theta=5e5, rope_scale_factor=factor)
    assert api.load(files).decoder.config.rope == api.load(folder).decoder.config.rope
    assert_same(files, folder)


@pytest.mark.parametrize(("dim", "layers", "factor"), [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8)])
def test_an_untied_llama_3_is_known_by_its_sizes(dim, layers, factor):
    assert rope_factor({"dim": dim, "n_layers": layers}, tied=False) == factor


def test_a_missing_shard_and_an_unknown_parameter_are_refused(plain, tmp_path):
    files = write_meta(plain, tmp_path / "shards", shards=2)
    (tmp_path / "shards" / "consolidated.01.pth").unlink()
    with pytest.raises(api.Refusal, match="shards missing"):
        api.load(files)
    with pytest.raises(api.Refusal, match="use_qk_norm"):
        api.load(write_meta(plain, tmp_path / "odd", use_qk_norm=True))


@pytest.mark.parametrize(
    "typed",
    [
        {"use_scaled_rope": "false"},
        {"rope_theta": None},
        {"dim": 64.0},
        {"n_heads": 0},
        {"n_kv_heads": 0},
        {"norm_eps": -1},
    ],
    ids=str,
)
def test_a_parameter_of_the_wrong_type_is_refused_by_name(plain, tmp_path, typed):
    with pytest.raises(api.Refusal, match=f"must give {next(iter(typed))}"):
        api.load(write_meta(plain, tmp_path / "typed", **typed))


def test_llama2_c(plain, tmp_path):
    state = tiny.as_meta(load_file(plain / "model.safetensors"), head_dim=16)
    content = {"model": {f"_orig_mod.{name}": t for name, t in state.items()}, "iter_num": 9, "config": {"lr": 0.1}}
    torch.save(content | {"model_args": PARAMS | {"max_seq_len": 256, "dropout": 0.1}}, tmp_path / "stories.pt")
    assert_same(api.MetaFiles(str(tmp_path / "stories.pt"), str(plain / "tokenizer.json")), plain)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pickled", [False, True])
def test_sharded_folders(tmp_path, dtype, pickled):
    whole, sharded = tiny.write_checkpoint(tmp_path / "whole", dtype=dtype), tmp_path / "sharded"
    transformers.AutoModelForCausalLM.from_pretrained(whole).save_pretrained(sharded, max_shard_size="60KB")
    tiny.byte_tokenizer().save_pretrained(sharded)
    parts = list(sharded.glob("*.safetensors"))
    assert len(parts) > 2
    if pickled:
        index = sharded / "model.safetensors.index.json"
        text = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
        (sharded / "pytorch_model.bin.index.json").write_text(text)
        for part in parts:
            torch.save(load_file(part), sharded / f"pytorch_{part.stem}.bin")
            part.unlink()
    assert_same(sharded, whole)


def test_a_pickle_cannot_run_code(plain, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(api.Refusal, match="could run code"):
        api.load(api.MetaFiles(str(tmp_path / "bad.pt"), str(plain / "tokenizer.json")))
    assert not (tmp_path / "ran").exists()


def train_sentencepiece(folder, **changes):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= changes
    sentencepiece.SentencePieceTrainer.train(
        input=BUILT_IN, model_prefix=folder / "tokenizer", vocab_size=480, remove_extra_whitespaces=False, **options
    )
    return folder / "tokenizer.model"


def test_sentencepiece_ids(tmp_path):
    path = train_sentencepiece(tmp_path)
    ours, theirs = load_tokenizer_file(path), sentencepiece.SentencePieceProcessor(str(path))
    assert [ours.encode(text) for text in SAMPLES] == theirs.encode(SAMPLES)
    assert (ours.prefix, ours.stop_ids) == ([1], (2,))


@pytest.mark.parametrize("settings", [{"model_type": "unigram"}, {"add_dummy_prefix": False}])
def test_a_sentencepiece_model_is_read_as_it_was_trained(tmp_path, settings):
    path, lines = train_sentencepiece(tmp_path, **settings), BUILT_IN.read_text().split(". ")[:20]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    for ours in (load_tokenizer_file(path), load_tokenizer(tmp_path)):
        assert list(map(ours.encode, lines)) == sentencepiece.SentencePieceProcessor(str(path)).encode(lines)
    path.write_bytes(b"")
    with pytest.raises(api.Refusal, match="holds no tokens"):
        load_tokenizer(tmp_path)


def test_a_stray_byte_token_does_not_stop_the_stream(tmp_path):
    tokenizer = load_tokenizer_file(train_sentencepiece(tmp_path))
    ids = tokenizer.backend.convert_tokens_to_ids(["<0x0A>", "<0xE2>", "▁the", "▁the"])
    assert "".join(stream(tokenizer, tokenizer.encode("a"), ids)) == "\n\ufffd the the"


def test_a_tied_checkpoint_may_store_its_head_alone(tmp_path):
    tiny.write_checkpoint(tmp_path, tie_word_embeddings=True)
    tokens, tensors = tiny.random_tokens(1, 8), load_file(tmp_path / "model.safetensors")
    expected = tiny.transformers_logits(tmp_path, tokens)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    torch.testing.assert_close(api.load(tmp_path, 8).decoder(tokens), expected, atol=1e-4, rtol=0)


def test_a_saved_sentencepiece_model_gives_the_same_ids_without_its_trainers_paths(tmp_path):
    path = train_sentencepiece(tmp_path)
    load_tokenizer_file(path).save(tmp_path / "saved")
    saved = tmp_path / "saved" / "tokenizer.model"
    for private in (str(tmp_path).encode(), str(BUILT_IN).encode()):
        assert private in path.read_bytes() and private not in saved.read_bytes()
    before, after = (sentencepiece.SentencePieceProcessor(str(each)).encode(SAMPLES) for each in (path, saved))
    assert before == after


def test_llama_3_tiktoken_ids(tmp_path):
    pieces = [bytes([n]) for n in range(256)] + [b"he", b" t", b" the", b"re", b"12", b"123", b"  "]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    (tmp_path / "tokenizer.model").write_text(
        "".join(f"{base64.b64encode(p).decode()} {n}\n" for p, n in ranks.items())
    )
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+"
    )
    theirs = tiktoken.Encoding("test", pat_str=pattern + r"(?!\S)|\s+", mergeable_ranks=ranks, special_tokens={})
    ours, base = load_tokenizer_file(tmp_path / "tokenizer.model"), len(pieces)
    assert [ours.encode(text) for text in SAMPLES] == [theirs.encode(text) for text in SAMPLES]
    assert (ours.prefix, ours.stop_ids, len(ours)) == ([base], (base + 1, base + 9, base + 8), base + 256)
    chat = ours.encode_chat([{"role": "user", "content": "Hi"}])
    assert chat[:2] == [base, base + 6] and chat[-3:] == [base + 7, 10, 10]


def test_a_file_that_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(api.Refusal, match="not a whole"):
        load_tokenizer_file(tmp_path / "tokenizer.model")


def test_executorchs_command_line_works_as_typed(tmp_path, command, monkeypatch):
    folder = tiny.write_checkpoint(tmp_path / "hub", head_dim=16, vocab_size=480)
    write_meta(folder, tmp_path / "meta")
    monkeypatch.chdir(train_sentencepiece(tmp_path / "meta").parent)
    typed = "-t tokenizer.model -p params.json -c consolidated.00.pth --max_seq_len 129 -qmode 16a4w-hqq --limit 5"
    status, out, error = command(cli, *typed.split())
    assert status == 0, error
    assert "on the emulator" in out and "640 tokens" in out and "C++ tokenizer" not in out
    assert api.load("consolidated.00-16a4w-hqq/quantized").origin_places[0].params == str(
        tmp_path / "meta" / "params.json"
    )


def test_executorchs_other_flags():
    typed = "-kv --qnn -d fp32 -E 4,0 -n llama.pte --output-dir out --max_seq_length 64 --max_context_length 512"
    recipe = cli.recipe_from(cli.parser().parse(typed.split()))
    assert (recipe.max_seq_len, recipe.prefill_len, recipe.embedding_bits) == (512, 64, 4)
    both = cli.recipe_from(cli.parser().parse(["--max_seq_length", "512", "--max_context_length", "512"]))
    assert Settings.of(both).quantize.target.chunk(both.max_seq_len) == 128
    assert cli.recipe_from(cli.parser().parse(["--model", "a/b", "--revision", "v1"])).model == "a/b@v1"
