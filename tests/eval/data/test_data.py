"""The data files that people have, as `--text` and `--calibration_data` read them."""

import csv
import gzip
import json
import os
import random
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

import tiny
from eval.data import files, token_stream
from eval.data.documents import Chat, read_documents
from eval.text import BUILT_IN, check_readable, windows
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer

TEXTS = ["2024-01-01", "NA", "007", 'One, "two";\nthree \u2028 é 🙂']
TOKENIZER = Tokenizer(tiny.byte_tokenizer(), (1,))
ASKED = [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]


def write(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, list(records[0]), delimiter="\t" if path.suffix == ".tsv" else ";")
            writer.writeheader()
            writer.writerows(records)
    else:
        text = json.dumps(records, indent=1) if "array" in path.name else "\r\n\r\n".join(map(json.dumps, records))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode("utf-8-sig"))
    return path


def spelled(window):
    return TOKENIZER.backend.decode(window)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.txt", "array.json", "array", "a.jsonl.gz", "a.gz", "a.csv", "a.tsv", "a[1].parquet"]
)
def test_each_kind_of_file_gives_its_texts_unchanged(tmp_path, name, monkeypatch):
    monkeypatch.setattr(files, "PIECE", 7)  # so that pieces end inside every kind of token
    path = write(tmp_path / name, [{"id": n, "text": text} for n, text in enumerate(TEXTS)])
    assert [spelled(window) for window in windows(TOKENIZER, path, 256)] == ["<s>" + "\n\n".join(TEXTS)]


@pytest.mark.parametrize("text", ['{"a": 1} is an object.', '"Hello"\n"Hi"', "[1] A note", "PAR1 is a receptor"])
def test_prose_that_starts_like_data_is_prose(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert list(read_documents(tmp_path / "a.txt")) == [text]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": ASKED},
        {"messages": json.dumps(ASKED)},
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"prompt": "Add.\n\n1 2", "completion": "3"},
        {"instruction": "", "input": "Add.\n\n1 2", "output": "3"},
        {"prompt": ASKED[:1], "completion": ASKED[1:]},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in ASKED]},
    ],
)
def test_each_form_of_record_gives_the_templates_ids(tmp_path, name, record):
    expected = TOKENIZER.backend.apply_chat_template(ASKED, return_dict=False)
    assert windows(TOKENIZER, write(tmp_path / name, [record] * 2), 64) == [expected] * 2


def test_a_model_with_no_template_reads_pairs_as_text_and_refuses_chats(tmp_path):
    base = Tokenizer(tiny.byte_tokenizer(chat=False), (1,))
    path = write(tmp_path / "a.jsonl", [{"prompt": "1+2=", "completion": "3"}])
    assert spelled(windows(base, path, 64)[0]) == "<s>1+2=3\n\n"
    with pytest.raises(Refusal, match=r"line 3: .*no chat template"):
        windows(base, write(path, [{"text": "a"}, {"messages": ASKED}]), 64)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tools_and_their_calls_reach_the_template(tmp_path, name):
    tools = [{"type": "function", "function": {"name": "add"}}]
    calls = [{"function": {"name": "add", "arguments": arguments}} for arguments in ('{"a": 1}', '{"a": 2.5, "b": 0}')]
    turns = [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "42", "tool_calls": None},
    ]
    backend = tiny.byte_tokenizer()
    backend.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content + '|' }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    (window,) = windows(Tokenizer(backend, (1,)), write(tmp_path / name, [{"messages": turns, "tools": tools}]), 256)
    assert spelled(window) == json.dumps(tools) + '|{"a": 1}{"a": 2.5, "b": 0}42|'


def test_a_csv_file_may_have_a_title_and_padded_cells(tmp_path):
    (tmp_path / "a.csv").write_text('Exported rows\n\nId, Text\n1, "a, b"\n,\n2, c')
    assert list(read_documents(tmp_path / "a.csv")) == ["a, b", "\n\n", "c"]


def test_texts_and_chats_mix_in_one_file(tmp_path):
    path = write(tmp_path / "a.jsonl", [ASKED, {"text": "a"}, {"text": ""}, "b", {"messages": ASKED}])
    assert list(read_documents(path)) == [Chat(ASKED), "a", "\n\n", "b", Chat(ASKED)]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}', "line 2 holds .*ud83d.*half of a character"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "\\ud83d"}]}', "line 1 holds"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2, holds a byte that is not UTF-8"),
        ("a.jsonl", b'{"text": 5}', "line 1 has 5 where a string"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not text"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "each message"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.log", b'{"level": "info"}\n{"level": "warn"}', 'line 1 must be .*"level"'),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', "record 2 on line 1 must be"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.csv", b"text\nHello, world\n", "line 2 has 2 cells"),
        ("a.csv", b'text\n"Hello\nworld\n', "line 2 is not valid CSV"),
        ("a.csv", b"id,body\n1,a\n", "no column.*id,body"),
        ("a.gz", gzip.compress(b"some text")[:-6], "cut short"),
        ("a.parquet", b"PAR1\x15 and no more", "not a whole Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, named):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=named):
        check_readable(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_the_size_limit_holds_after_unpacking(tmp_path, name, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 50_000)
    with pytest.raises(Refusal, match="more than the limit"):
        check_readable(write(tmp_path / name, [{"text": "a" * 1000}] * 100))


def test_every_answer_is_scored_after_its_system_prompt(tmp_path):
    system = {"role": "system", "content": "Rules " + "x" * 60 + " end."}
    turns = [turn | {"content": f"{turn['role'][0]}{n}"} for n in range(7) for turn in ASKED]
    path = write(tmp_path / "a.jsonl", [{"messages": [system, *turns]}])
    cut = windows(TOKENIZER, path, 128)
    assert max(map(len, cut)) <= 128 and all(system["content"] in spelled(window) for window in cut)
    assert all(sum(f"u{n}<|done|><|turn|>assistant\na{n}" in spelled(w) for w in cut) == 1 for n in range(7))
    short = windows(TOKENIZER, path, 64)  # less than the system prompt
    assert [len(window) for window in short] == [64] * 7
    for n, text in enumerate(map(spelled, short)):
        assert text.startswith("<s><|turn|>system\nRules") and text.endswith(
            f"u{n}<|done|><|turn|>assistant\na{n}<|done|>"
        )


def trained(kind):
    """A BPE with long merges, split as Llama 3's is, or unsplit after a leading space as SentencePiece's is."""
    backend = tokenizers.Tokenizer(models.BPE(unk_token="?"))
    if kind == "split":
        pattern = tokenizers.Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*[\r\n]+|\s+(?!\S)|\s+")
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    corpus = [*BUILT_IN.read_text().split("\n"), *["a" * 16, "1234567" * 3, "x\n    \n     y"] * 50]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=600, special_tokens=["?", "<|turn|>"]))
    return backend


@pytest.mark.parametrize("kind", ["split", "unsplit"])
def test_a_long_text_gets_the_ids_of_tokenizing_it_whole_in_small_chunks(kind, monkeypatch):
    monkeypatch.setattr(token_stream, "CHUNK", 2000)
    monkeypatch.setattr(token_stream, "OVERLAP", 400)
    backend, prose, sizes = trained(kind), BUILT_IN.read_text() * 2, []

    def encode(text):
        sizes.append(len(text))
        return backend.encode(text).ids

    digits = "".join(random.Random(0).choices("1234567", k=20_000))
    for text in (prose, "".join(prose.split()), "a" * 20_001, digits, "<|turn|>a " * 2000):
        assert list(token_stream.stream_ids([text], encode)) == backend.encode(text).ids
    assert max(sizes) < 5000
    spaces = f"x\n{' ' * 9000}\n{' ' * 9000}y"
    assert list(token_stream.stream_ids([spaces], encode)) == backend.encode(spaces).ids


def test_a_limit_spares_the_rest_of_the_file(tmp_path):
    (tmp_path / "a.txt").write_text("abcdefgh" * 1_000_000)
    tracemalloc.start()
    cut = windows(TOKENIZER, tmp_path / "a.txt", 9, limit=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(map(spelled, cut)) == ["<s>abcdefgh"] * 2 and peak < 8_000_000


SYSTEM = {"role": "system", "content": "Be brief."}
EARLIER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"Question": "Add.", "Context": "1 2", "Answer": 3}, ASKED),
        ({"instruction": "Add.", "question": "1 2", "answer": "3"}, ASKED),
        ({"instruction": "Add.", "input": "1 2", "prompt": "Add.\n\n1 2", "output": "3"}, ASKED),
        ({"system_prompt": "Be brief.", "question": "Add.\n\n1 2", "response": "3"}, [SYSTEM, *ASKED]),
        ({"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Yes?"]]}, EARLIER + ASKED),
        ({"prompt": ASKED[:1], "completion": "3"}, ASKED),
        ({"messages": [ASKED[0], {"role": "model", "content": "3"}]}, ASKED),
        ({"messages": [{"role": "tool", "content": [{"t": 3}]}]}, [{"role": "tool", "content": '[{"t": 3}]'}]),
        ({"messages": [{"role": "tool", "content": 0}]}, [{"role": "tool", "content": "0"}]),
    ],
)
def test_no_part_of_a_record_is_lost(tmp_path, record, messages):
    assert [chat.messages for chat in read_documents(write(tmp_path / "a.jsonl", [record]))] == [messages]


@pytest.mark.parametrize(
    ("name", "content"), [("a.tsv", "text\nHi, you"), ("a.json", '[{"from":"w","text":"Hi, you"}]')]
)
def test_a_comma_in_a_tsv_and_a_key_named_from_are_only_data(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert list(read_documents(tmp_path / name)) == ["Hi, you"]


def test_a_pipe_is_not_drained_by_the_early_check():
    reading, writing = os.pipe()
    os.write(writing, b"Some text.")
    os.close(writing)
    check_readable(path := Path(f"/dev/fd/{reading}"))
    assert list(map(spelled, windows(TOKENIZER, path, 64))) == ["<s>Some text."]
    os.close(reading)
