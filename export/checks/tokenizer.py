"""Writes the bundle's tokenizer, and proves it in ExecuTorch's C++ library against the one that was checked."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from backends.runners import RunnerSettings, RunnerVersion
from backends.target import TextReading
from eval.text import BUILT_IN
from export.checks.phone_tokenizer import phone_form
from runtime.records.phone_text import PhoneText
from runtime.system.child import Child
from runtime.system.errors import HalfbyteError, Refusal
from runtime.system.files import read_text
from runtime.tokenizer.controls import MARK
from runtime.tokenizer.native import Reading
from runtime.tokenizer.tokenizer import QUESTION, SYSTEM, Tokenizer

SAMPLES = (
    "Le marché est fermé. Schön, daß du da bist! ¿Qué año? Tiếng Việt, İstanbul, Łódź.",
    "Привет, мир! Γειά σου. مرحبا بالعالم. שלום. नमस्ते दुनिया। สวัสดีครับ",  # noqa: RUF001
    "안녕하세요. データを読む。你好，世界！𠮷",  # noqa: RUF001
    "Marks typed apart: marche\u0301, scho\u0308n, Vie\u0323\u0302t, Vi\u00ea\u0323t, \u30c6\u3099, and \u095b.",
    "🙂 Emoji: 🦩🙂, 👩🏽‍🚀, 🇯🇵, ❤️ and ∑ ≠ ½.",
    " One space first, two  here, five     there, and three last.   ",
    "  def f(x):\n\tif x:\n\t\treturn [1,\t2]\r\n\n\n        pass\n \n\u00a0no\u3000break\n",
    "I'M sure they've 1234567 or 3.14; a\n\n1 < 2, <b>x</b> <|not a token|> https://a.b/c?d=e_f",
    "\nok",
    " ",
    "a",
)
ADDED_TOKENS_TRIED = 64  # beside text and spaces, from each end of their list; a model may have thousands


@dataclass(frozen=True)
class Sample:
    """A text, and the ids that the model was checked with."""

    text: str
    ids: list[int]
    asks_for_bos: bool = False


def chats(tokenizer: Tokenizer) -> list[str]:
    """The samples as rendered chats, of one turn and of several."""
    if not tokenizer.can_chat:
        return []
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(SAMPLES[:7])]
    rendered = [tokenizer.render_chat([QUESTION])]
    for messages in [turns, [SYSTEM, *turns], *([QUESTION | {"content": text}] for text in SAMPLES)]:
        with suppress(Refusal):  # a template may take no system message, or only one turn
            rendered.append(tokenizer.render_chat(messages))
    return rendered


def trials(tokenizer: Tokenizer) -> list[Sample]:
    added = [token.content for token in tokenizer.backend.added_tokens_decoder.values()]
    tried = dict.fromkeys(added[:ADDED_TOKENS_TRIED] + added[-ADDED_TOKENS_TRIED:])
    beside_text = [f"{name}a{name} b {name}\n{name}{name}  c" for name in tried]
    escaped = [tokenizer.escape_message(text) for text in [*beside_text, *tried]]
    found = []
    for text in [*chats(tokenizer), *SAMPLES, *beside_text, *escaped, *read_text(BUILT_IN).split("\n\n")]:
        with suppress(Refusal):  # the text holds a token that the model has no row for
            found.append(Sample(text, tokenizer.encode(text)))
    return found


def runner_prompt(tokenizer: Tokenizer) -> tuple[list[int], Sample]:
    """What the file must add for a runner that always asks for BOS, and a prompt that then gives the checked ids.

    It adds none where a chat has none, or where cutting BOS from a chat's text would change the ids after it.
    """
    bos = tokenizer.prefix
    if not tokenizer.can_chat:
        return bos, Sample(SAMPLES[0], bos + tokenizer.encode(SAMPLES[0]), asks_for_bos=True)
    chat = tokenizer.render_chat([QUESTION])
    ids = tokenizer.encode(chat)
    rest = chat.removeprefix(tokenizer.backend.bos_token) if bos else chat
    if bos + tokenizer.encode(rest) == ids:
        return bos, Sample(rest, ids, asks_for_bos=True)
    return [], Sample(chat, ids, asks_for_bos=True)


def read_natively(path: Path, tried: Sequence[Sample], names: Sequence[str]) -> Reading | None:
    """None if the library cannot load the file."""
    texts = [(trial.text, trial.asks_for_bos) for trial in tried]
    answers = [trial.ids for trial in tried]
    try:
        with Child("tokenizer") as process:
            return process.call("runtime.tokenizer.native:read", path.resolve(), texts, answers, names)
    except HalfbyteError:
        return None


def text_mismatch(tokenizer: Tokenizer, tried: Sequence[Sample], reading: Reading | TextReading) -> str | None:
    """None if the library gives the checked ids for each text, and streams those ids as the checked text."""
    wrong = [trial for trial, ids in zip(tried, reading.ids, strict=True) if ids != trial.ids]
    if wrong:
        return f"gives other ids for {len(wrong)} of {len(tried)} texts, such as {wrong[0].text[:40]!a}"
    for trial, streamed in zip(tried, reading.streamed, strict=True):
        # A stream cannot know that it is at a text's start, where SentencePiece drops one space.
        expected = tokenizer.backend.backend_tokenizer.decode(trial.ids, skip_special_tokens=False)
        if streamed not in (trial.text.replace(MARK, ""), expected, f" {expected}"):
            wrong.append(trial)
    if wrong:
        return f"decodes {len(wrong)} of {len(tried)} texts wrongly, such as {wrong[0].text[:40]!a}"
    return None


def stop_mismatch(tokenizer: Tokenizer, end_of_turn: int | None, stops: Sequence[int]) -> str | None:
    """None if a runner with these stops ends the model's turn, and stops at no token of ordinary text."""
    if end_of_turn is not None and end_of_turn not in stops:
        return f"would not stop at the model's end of turn, token {end_of_turn}"
    special = {index for index, token in tokenizer.backend.added_tokens_decoder.items() if token.special}
    for stop in stops:
        if stop < len(tokenizer) and stop not in special and stop not in tokenizer.stop_ids:
            return f"would stop at the ordinary token {stop}"
    return None


def write_phone_file(
    tokenizer: Tokenizer, folder: Path, bos: list[int], aliases: dict[str, int], guesses_eos: bool
) -> Path:
    from tokenizers.models import BPE

    tokenizer.save(folder)
    if not isinstance(tokenizer.backend.backend_tokenizer.model, BPE):  # the library's JSON reader knows no other kind
        return folder / ("tokenizer.model" if tokenizer.sentencepiece else "tokenizer.json")
    form = phone_form(tokenizer, bos, aliases, guesses_eos)
    (folder / "tokenizer.json").write_text(json.dumps(form, ensure_ascii=False), encoding="utf-8")
    return folder / "tokenizer.json"


def choose_version(tokenizer: Tokenizer, end_of_turn: int | None, runner: RunnerSettings) -> RunnerVersion:
    """The version of the model's own family, whose built-in chat template is the nearest; else the general one."""
    for version in (runner.general, *runner.others):
        if (
            end_of_turn is not None
            and tokenizer.backend.backend_tokenizer.token_to_id(version.stop_name) == end_of_turn
        ):
            return version
    return runner.general


def ship_tokenizer(tokenizer: Tokenizer, folder: Path, runner: RunnerSettings | None) -> PhoneText:
    """Write the bundle's tokenizer files, and try the phone's as the phone will load it.

    `runner` is None for `TextLLMRunner`, which reads the program's stop tokens, and asks for BOS only if the app does.
    """
    end_of_turn = tokenizer.end_of_turn()
    if end_of_turn not in tokenizer.stop_ids:
        end_of_turn = next(iter(tokenizer.stop_ids), None)
    aliases, versions = {}, []
    if runner is None:
        bos = tokenizer.prefix
        prompt = Sample(SAMPLES[0], bos + tokenizer.encode(SAMPLES[0]), asks_for_bos=True)
    else:
        bos, prompt = runner_prompt(tokenizer)
        versions = [choose_version(tokenizer, end_of_turn, runner), runner.general]
        if end_of_turn is not None and runner.general.stop_name not in tokenizer.backend.added_tokens_encoder:
            aliases[runner.general.stop_name] = end_of_turn
    guesses_eos = runner is not None or not tokenizer.stop_ids
    path = write_phone_file(tokenizer, folder, bos, aliases, guesses_eos)

    tried = [*trials(tokenizer), prompt]
    reading = read_natively(path, tried, [version.stop_name for version in versions])
    if reading is None:
        unread = f"ExecuTorch's C++ tokenizer cannot load {path.name}"
        return PhoneText(tokenizer_file=path.name, tokenizer_mismatch=unread, runner_version=None, tokenizer_texts=0)
    mismatch = text_mismatch(tokenizer, tried, reading)

    if runner is None:
        stops = list(tokenizer.stop_ids) or [reading.eos]
        wrong_stop = stop_mismatch(tokenizer, end_of_turn, stops)
        if reading.size != len(tokenizer):
            wrong_stop = f"would choose among {reading.size} tokens, where the model has {len(tokenizer)}"
        runner_version, android = None, True
    else:
        stops, general_stops = (sorted({reading.eos, first}) for first in reading.first_ids)
        wrong_stop = stop_mismatch(tokenizer, end_of_turn, stops)
        runner_version = None if wrong_stop else versions[0].name
        android = runner.suits_android and stop_mismatch(tokenizer, end_of_turn, general_stops) is None
    return PhoneText(
        tokenizer_file=path.name,
        tokenizer_mismatch=mismatch and f"ExecuTorch's C++ tokenizer {mismatch}",
        runner_version=runner_version,
        tokenizer_texts=len(tried),
        runner_mismatch=wrong_stop and f"The stock runner {wrong_stop}",
        runner_stop_tokens=stops,
        runner_adds_bos=bool(bos),
        android_module=android,
    )
