"""The check's rows: languages, kinds of text, several texts of the user's, and their conversations."""

import json
import os
import re
import shutil
import threading
from dataclasses import replace

import pytest

import tiny
from export import api, llama
from export.checks import remedies
from export.checks.texts import choose_texts
from export.recipe.settings import Settings
from runtime import inspect
from runtime.records.history import History
from runtime.records.scores import Against, Answer, Answers, Check, Kind, Row, Score, Subject, Text

CONTEXT = 96
ARABIC, BRACES = "".join(map(chr, range(0x627, 0x64B))), "{}"


def write_damaged(folder, characters):
    """A float model, and in `damaged` an 8-bit one that is wrong only where it reads these characters' first bytes."""
    source = tiny.write_checkpoint(folder / "float", num_hidden_layers=1)
    model = tiny.quantized(source, CONTEXT, quantization_mode="8da8w", effort="none", calibration_samples=None)
    table = model.decoder.embed_tokens
    codes, ids = table.quantized.codes.clone(), list({model.tokenizer.encode(each)[0] for each in characters})
    codes[ids] = codes[ids].roll(1, 1)
    table.quantize(replace(table.quantized, codes=codes))
    api.save(model, folder / "damaged")


@pytest.fixture
def export(command, tmp_path):
    """Checks a checkpoint in `tmp_path`. Gives the status, the manifest and stderr."""

    def run(model, out, *flags):
        flags = "--json", "--eval-only", "--limit", 2, *flags
        status, printed, errors = command(llama, "--model", tmp_path / model, "-o", tmp_path / out, *flags)
        return status, printed and json.loads(printed.splitlines()[-1]), errors

    return run


def rows(manifest):
    return {row["on"]["name"]: row for row in manifest["check"]["rows"]}


def reasons(manifest):
    return " ".join(manifest["verdict"]["reasons"])


def texts_of(model, **options):
    return choose_texts(model.tokenizer, model.decoder.context, Settings.of(api.Recipe(**options)).check)


def test_a_language_past_the_limit_is_named_wherever_the_verdict_is_and_fails_nothing(tmp_path, command):
    write_damaged(tmp_path, ARABIC)
    out = tmp_path / "out"
    status, table, _ = command(llama, "--model", tmp_path / "damaged", "-o", out, "--limit", 1)
    manifest = json.loads((out / "manifest.json").read_text())
    assert status == 0 and manifest["verdict"]["status"] == "verified" and len(rows(manifest)) == 18 + 4
    (caveat,) = manifest["verdict"]["reasons"]
    assert f"Arabic (KL {rows(manifest)['Arabic']['score']['kl']:.3f})." in caveat and "--languages ar." in caveat
    inspected = command(inspect, out)
    assert inspected[0] == 0 and all(caveat in shown for shown in (table, inspected[1]))
    assert caveat in (out / "report.html").read_text() and re.search("On Arabic +KL .*past the limit", table)


def test_a_named_language_is_gated_and_no_later_export_hides_its_failure(tmp_path, export):
    write_damaged(tmp_path, ARABIC)
    assert export("damaged", "fine", "--languages", "de")[0] == 0
    status, failed, errors = export("damaged", "out", "--languages", "de,ar")
    assert status == 1 and "on Arabic, past" in reasons(failed) and "German" not in reasons(failed)
    assert "Export the float model with" in errors and rows(failed)["Arabic"]["score"]["tokens"] == 2 * (CONTEXT - 1)

    status, again, _ = export("out-unfinished", "other", "--languages", "es")
    assert status == 1 and "on Arabic, past --max-kl 0.25. An earlier check" in reasons(again)
    assert export("other-unfinished", "third", "--languages", "es")[0] == 1
    assert export("other-unfinished", "accepted", "--max-kl", 99)[0] == 0


def test_a_checkpoint_keeps_its_languages_unless_others_are_named(tmp_path, export):
    source = tiny.write_checkpoint(tmp_path / "float", num_hidden_layers=1)
    options = {"quantization_mode": "int8", "effort": "none", "calibration_samples": None}
    api.save(tiny.quantized(source, 32, languages="zh,de", **options), tmp_path / "first")
    for model, out, flags, gated in [
        ("first", "second", (), ["de", "zh"]),
        ("second", "third", ("--languages", "Korean"), ["ko"]),
        ("third", "fourth", (), ["ko"]),
    ]:
        manifest = export(model, out, *flags)[1]
        assert [row["on"]["key"] for row in rows(manifest).values() if row["is_gated"]] == gated
        assert manifest["recipe"]["languages"] == gated


def test_a_stored_check_stands_in_only_for_the_languages_and_texts_that_it_gated(tmp_path, export):
    source = tiny.write_checkpoint(tmp_path / "float", num_hidden_layers=1)
    a, b, c = (tmp_path / name for name in "abc")
    for path in (a, b, c):
        path.write_text(f"The text of {path.name}.")
    named = "--languages", "de", "--text", a, b
    export("float", "out", "-qmode", "int8", "--effort", "none", "--max_seq_len", 32, *named)
    shutil.rmtree(source)
    for flags, against in [
        (("--text", b), "float"),
        (("--text", a, c), "unrounded"),
        (("--languages", "es"), "unrounded"),
        (("--limit", 3), "unrounded"),
    ]:
        assert export("out", "again", *flags)[1]["check"]["against"] == against, flags


def test_a_kind_of_text_past_the_limit_is_named(tmp_path, export):
    write_damaged(tmp_path, "0123456789")
    status, manifest, _ = export("damaged", "out", "--limit", 1, "--max-kl", 0.4)
    assert status == 0 and re.search(r"past --max-kl 0.4: arithmetic \(KL .*--calibration_data", reasons(manifest))


def test_every_text_has_its_row_and_is_gated(tmp_path, export):
    write_damaged(tmp_path, BRACES)
    good, bad = tmp_path / "a" / "text.txt", tmp_path / "b" / "text.txt"
    for path, text in {good: "Plain words, and no more.", bad: "{{}}" * 20}.items():
        path.parent.mkdir()
        path.write_text(text)
    status, manifest, _ = export("damaged", "out", "--text", good, bad)
    assert status == 1 and "on text.txt (text 2), past" in reasons(manifest)
    assert manifest["check"]["text"]["tokens"] == 25 and not rows(manifest)["English"]["is_gated"]
    expected = api.evaluate(api.load(tmp_path / "damaged"), bad, api.load(tmp_path / "float"))
    assert rows(manifest)["text.txt (text 2)"]["score"]["kl"] == pytest.approx(expected.kl)
    assert export("out-unfinished", "again", "--text", good)[0] == 1


def test_a_text_is_a_path_a_string_or_a_list(tmp_path):
    assert {api.Recipe(text=given).text for given in (tmp_path, str(tmp_path), [tmp_path, str(tmp_path)])} == {
        (tmp_path,)
    }
    assert api.Recipe(text=None).text == ()


def conversation(system, *said):
    turns = [{"role": ("user", "assistant")[at % 2], "content": words} for at, words in enumerate(said)]
    return json.dumps({"messages": [{"role": "system", "content": system}, *turns]}) + "\n"


def test_the_chat_check_answers_the_users_conversations_and_keeps_none_of_their_words(tmp_path, command):
    source = tiny.write_echo(tmp_path / "float")  # its answers are made of the prompt
    (chats := tmp_path / "chats.jsonl").write_text(
        conversation("SECRET rules", "SECRET one", "Yes", "SECRET two", "No")
    )
    model = api.load(source, 128)
    assert [model.tokenizer.decode(question.prompt) for question in texts_of(model, text=chats).questions] == [
        "system\nSECRET rulesuser\nSECRET oneassistant\nYesuser\nSECRET twoassistant\n",
        "system\nSECRET rulesuser\nSECRET oneassistant\n",
    ]
    flags = "-qmode", "int8", "--effort", "none", "--max_seq_len", 128, "--text", chats
    status, table, errors = command(llama, "--model", source, "-o", tmp_path / "out", *flags)
    chat = json.loads((tmp_path / "out/manifest.json").read_text())["check"]["chat"]
    assert status == 0 and "in your conversations" in table and chat["score"]["tokens"] >= 2 * 32
    assert [(answer["question"], answer["text"], answer["reference"]) for answer in chat["answers"]] == [
        (f"message {number} of chat 1 in chats.jsonl", "", None) for number in (4, 2)
    ]
    files = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(b"SECRET" in content for content in [*files, table.encode(), errors.encode()])


def test_a_long_conversation_keeps_its_system_prompt_and_its_last_turn_even_from_a_pipe(checkpoint, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    chat = conversation("Rules.", *(f"Turn {number}" for number in range(21)))
    threading.Thread(target=pipe.write_text, args=[chat], daemon=True).start()
    model = api.load(checkpoint, 128)
    questions = texts_of(model, text=pipe).questions
    last = model.tokenizer.decode(questions[0].prompt)
    assert len(questions) == 6 and all(len(question.prompt) <= 96 for question in questions)
    assert last.startswith("system\nRules.user\n") and last.endswith("Turn 19user\nTurn 20assistant\n")


def test_a_named_language_is_read_whole_and_the_others_only_begun(checkpoint):
    texts = texts_of(api.load(checkpoint, 256), languages="de")
    english, german = texts.gated
    assert (english.on.key, german.on.key, german.is_partial) == ("en", "de", False) and german.tokens > 2500
    assert {text.tokens for text in texts.openings if text.on.kind is Kind.LANGUAGE} == {127}


def checked(*rows, text=0.0, chat=None, against=Against.FLOAT):
    return Check("float", Score(100, 1.0, kl=text), chat, against=against, on=Text("mine.txt", "digest"), rows=rows)


def german(kl, tokens=500, is_gated=True, is_partial=False):
    return Row(Subject(Kind.LANGUAGE, "de", "German"), Score(tokens, 1.0, kl=kl), is_gated, is_partial)


def answers(kl, conversations=None):
    return Answers([Answer("", "", False)], Score(48, 1.0, kl=kl), conversations)


@pytest.mark.parametrize(
    ("earlier", "later", "still_fails"),
    [
        (checked(german(1)), checked(german(0)), False),
        (checked(german(1)), checked(german(0, tokens=100, is_partial=True)), True),
        (checked(german(1)), checked(german(0, is_gated=False)), True),
        (checked(german(1)), checked(german(0), against=Against.UNROUNDED), True),
        (checked(german(0), text=1), checked(), False),  # what failed is measured again, though German is not
        (checked(chat=answers(1, "theirs")), checked(chat=answers(0)), True),
        (checked(chat=answers(1, "theirs")), checked(chat=answers(0, "theirs")), False),
    ],
)
def test_a_failure_stands_until_as_much_of_the_same_passes(earlier, later, still_fails):
    history = History().with_check(earlier, 0.25).with_check(later, 0.25)
    assert history.failed_limit == (0.25 if still_fails else None)


def test_the_remedy_for_a_language_depends_on_whether_the_weights_were_solved_for_it(checkpoint):
    model, grids, failed = api.load(checkpoint, 16), tiny.settings().grids, [(checked(), german(1))]
    for solved_for, remedy in [(["zh"], "--languages de,zh,"), (["de"], "--calibration_data with text in German,")]:
        history = History(languages=("de", "zh"), recipe={"languages": solved_for})
        assert remedy in remedies.for_kl(replace(model, history=history), grids, failed)
