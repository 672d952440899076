"""Rewrites a tokenizer.json into the form that ExecuTorch's C++ library reads as Hugging Face's reads the original.

Both libraries cut a text at the added tokens, normalize each segment, split it into pieces, and run BPE on each piece.
The C++ one differs in these ways:

- It has no Metaspace step, and its NFC drops accents.
- It ignores an added token's flags, and no merge may make or use an added token.
- A regular expression keeps only its matches, and drops the text between them.
- It takes a piece whole if the vocabulary has it.
- It decodes one token at a time, so a step that strips the text's first space strips every word's.
- It guesses EOS from the added tokens' names, and falls back to id 0.

So an added token that needs more than a plain cut is *inlined*: it becomes an ordinary entry of the vocabulary, which
the normalizer can see and the pre-tokenizer leaves as one piece. No id changes.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, permutations
from typing import Any

from runtime.tokenizer.controls import byte_level_spelling, spelled_mark
from runtime.tokenizer.tokenizer import STOPS, Tokenizer

Step = dict[str, Any]  # of a normalizer, a pre-tokenizer or a decoder
AddedToken = dict[str, Any]  # an entry of `added_tokens`

SPACE = "▁"  # SentencePiece's
CUT = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own marks
WHITESPACE = r"[\t-\r\x{85}\p{Z}]*"  # \s is ASCII alone in one of the library's two regex engines
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
EOS_HINTS = ("eos", "end")  # the library's EOS is the one added token whose name holds either
UNUSED_EOS = "<|unused_eos|>"


@dataclass(frozen=True)
class Prefix:
    """The space that a tokenizer puts before a text."""

    text: str
    after_tokens: bool  # also after each added token
    doubles: bool  # even where the text starts with a space


def steps_of(stage: Step | None, key: str) -> list[Step]:
    """A stage as a flat list. `key` is where its Sequence keeps the steps."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    return [step for inner in stage[key] for step in steps_of(inner, key)]


def sequence(steps: list[Step], key: str) -> Step | None:
    return {"type": "Sequence", key: steps} if steps else None


def replace_text(old: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def replace_matches(pattern: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": new}


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It is a prefix tree, since Mistral alone has 771 control tokens."""
    words = sorted(set(words))
    branches = [
        escape(first) + any_of(word[1:] for word in group)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if not branches:
        return "" if words else "(?!)"
    if "" in words:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def escape(text: str) -> str:
    return re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", text)


def spellings(character: str) -> list[str]:
    """The ways to type a character with marks after a letter. Vietnamese keyboards give ệ as ê and a dot."""
    letter, *marks = list(unicodedata.normalize("NFD", character))
    found = []
    for *earlier, last in permutations(marks):
        start = letter + "".join(earlier)
        found += [start + last, unicodedata.normalize("NFC", start) + last]
    return [spelling for spelling in found if unicodedata.normalize("NFC", spelling) == character]


@cache
def nfc_steps() -> list[Step]:
    """NFC as replacements: each letter followed by its marks, and each character that NFC itself spells otherwise.

    Hangul spelled in jamo would take 11,172 more, and is left as it comes.
    """
    respelled: dict[str, str] = {}
    composed: dict[str, str] = {}
    for character in filter(unicodedata.decomposition, map(chr, range(sys.maxunicode + 1))):
        nfc, nfd = unicodedata.normalize("NFC", character), unicodedata.normalize("NFD", character)
        if nfc != character:
            respelled[character] = nfc
        elif nfd != character:
            composed |= dict.fromkeys(spellings(character), character)
    longest_first = sorted(composed.items(), key=lambda pair: -len(pair[0]))
    return [replace_text(old, new) for old, new in [*respelled.items(), *longest_first]]


def prefix_steps(prefix: Prefix, inlined: Sequence[str]) -> list[Step]:
    """Put the prefix before each stretch of ordinary text. The library's Prepend sees only a segment's start."""
    needs_none = any_of(inlined if prefix.doubles else [*inlined, prefix.text])
    steps = [{"type": "Prepend", "prepend": prefix.text}]
    if inlined or not prefix.doubles:
        steps.append(replace_matches(rf"\A{escape(prefix.text)}(?={needs_none})", ""))
    if prefix.after_tokens:
        steps += [replace_matches(rf"{escape(name)}(?!{needs_none}|\z)", name + prefix.text) for name in inlined]
    return steps


def strip_step(token: AddedToken) -> Step:
    """Remove the whitespace that an added token's flags make it swallow."""
    before, after = (WHITESPACE if token[side] else "" for side in ("lstrip", "rstrip"))
    return replace_matches(before + escape(token["content"]) + after, token["content"])


def split_step(pattern: str, whole: Sequence[str] = ()) -> Step:
    """Split into the pattern's matches and the text between them, but leave a piece that is one of `whole`."""
    guard = rf"\A{any_of(whole)}\z|" if whole else ""
    total = rf"{guard}{pattern}|[\s\S]+?(?={pattern}|\z)"
    return {"type": "Split", "pattern": {"Regex": total}, "behavior": "Isolated", "invert": False}


def cut_at(mark: str) -> Step:
    return {"type": "Split", "pattern": {"String": mark}, "behavior": "Removed", "invert": False}


def phone_pre_tokenizers(steps: list[Step], inlined: Sequence[str]) -> list[Step]:
    rewritten = [split_step(any_of(inlined))] if inlined else []
    for position, step in enumerate(steps):
        kind = step["type"]
        if kind == "Metaspace":
            if step["split"]:
                rewritten.append(split_step(f"{step['replacement']}[^{step['replacement']}]*", inlined))
        elif kind == "Digits":
            rewritten.append(split_step(r"\p{N}" if step["individual_digits"] else r"\p{N}+", inlined))
        elif kind == "ByteLevel":
            if step["use_regex"]:
                rewritten.append(split_step(GPT2_WORDS, inlined))
            rewritten.append(step | {"use_regex": False, "add_prefix_space": step["add_prefix_space"] and position > 0})
        elif kind == "Split" and "Regex" in step["pattern"] and (step["behavior"] == "Isolated" or step["invert"]):
            rewritten.append(split_step(step["pattern"]["Regex"], inlined))
        else:
            rewritten.append(step)
    return rewritten


def phone_decoders(steps: list[Step]) -> list[Step]:
    return [
        replace_text(step["replacement"], " ") if step["type"] == "Metaspace" else step
        for step in steps
        if step["type"] != "Strip"
    ]


def bos_processor(name: str, index: int) -> Step:
    """The library adds BOS through this step alone, and only when its caller asks for one."""
    bos = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": part, "type_id": 0}} for part in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {name: {"id": name, "ids": [index], "tokens": [name]}},
    }


def hints_at_eos(token: AddedToken) -> bool:
    return any(hint in token["content"] for hint in EOS_HINTS)


@dataclass(frozen=True)
class Pipeline:
    """The source's steps before BPE."""

    normalizers: list[Step]
    pre_tokenizers: list[Step]
    normalize: Callable[[str], str]

    @property
    def prefix(self) -> Prefix | None:
        for step in self.normalizers:
            if step["type"] == "Prepend":
                return Prefix(step["prepend"], after_tokens=True, doubles=True)
        for step in self.pre_tokenizers[:1]:  # a later step would put one before each piece
            if step["type"] == "Metaspace" and step["prepend_scheme"] != "never":
                return Prefix(step["replacement"], after_tokens=step["prepend_scheme"] == "always", doubles=False)
            if step["type"] == "ByteLevel" and step["add_prefix_space"]:
                return Prefix(" ", after_tokens=True, doubles=False)
        return None

    def has(self, pre_tokenizer: str) -> bool:
        return any(step["type"] == pre_tokenizer for step in self.pre_tokenizers)

    @property
    def replaces_spaces(self) -> bool:
        return self.has("Metaspace") or replace_text(" ", SPACE) in self.normalizers

    def piece(self, token: AddedToken) -> str:
        """An added token as the pre-tokenizer meets it."""
        text = self.normalize(token["content"]) if token["normalized"] else token["content"]
        return text.replace(" ", SPACE) if self.replaces_spaces else text

    def entry(self, token: AddedToken) -> str:
        """An inlined token as the vocabulary must spell it."""
        return byte_level_spelling(self.piece(token)) if self.has("ByteLevel") else self.piece(token)

    def is_run_of_spaces(self, token: AddedToken) -> bool:
        """Gemma lists these as added tokens, but its merges make them too, once spaces are replaced."""
        return self.replaces_spaces and not token["content"].strip(SPACE)

    def needs_inlining(self, token: AddedToken) -> bool:
        if self.prefix and not self.prefix.after_tokens:
            return True  # the library cannot tell the first segment from the others
        if token["normalized"] and self.normalize(token["content"]) != token["content"]:
            return True
        if self.has("ByteLevel") and not token["content"].isascii():
            return True  # the decoder would take a letter such as é for one byte
        return token["lstrip"] or token["rstrip"]


def phone_normalizers(pipeline: Pipeline, inlined: list[AddedToken], runs: list[AddedToken]) -> list[Step]:
    steps = [strip_step(token) for token in inlined if token["lstrip"] or token["rstrip"]]
    # A run that the text itself spells with ▁ is a piece of its own. As spaces, no shorter run matches it again.
    for length in sorted((len(token["content"]) for token in runs), reverse=True):
        steps.append(replace_text(SPACE * length, CUT + " " * length + CUT))
    for step in pipeline.normalizers:
        if step["type"] == "NFC":
            steps += nfc_steps()
        elif step["type"] != "Prepend":
            steps.append(step)
    if pipeline.has("Metaspace"):
        steps.append(replace_text(" ", SPACE))
    prefix = pipeline.prefix
    if prefix:
        # Hugging Face's Prepend runs before it looks for a normalized token, so no prefix follows such a token.
        cuts = [pipeline.piece(token) for token in inlined if not (prefix.doubles and token["normalized"])]
        steps += prefix_steps(prefix, cuts)
    return steps


def with_one_eos(tokenizer: Tokenizer, kept: list[AddedToken]) -> list[AddedToken]:
    """The added tokens that may stay so, if the library's guess of EOS is to be no token of ordinary text."""
    stops = (tokenizer.end_of_turn(), *tokenizer.stop_ids)
    candidates = [token for stop in stops for token in kept if token["id"] == stop]
    candidates += [token for token in kept if token["content"] in STOPS and token["special"]]
    others = [token for token in kept if not hints_at_eos(token)]
    eos = next(filter(hints_at_eos, candidates), None)
    if eos:
        return [*others, eos]
    first = tokenizer.backend.added_tokens_decoder.get(0)
    if first and first.special:
        return others
    # Id 0 is text. This entry lies past every id that the model can choose, so it stops nothing.
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [*others, {"id": len(tokenizer), "content": UNUSED_EOS, "special": True, **flags}]


def phone_form(tokenizer: Tokenizer, bos: Sequence[int], aliases: dict[str, int], guesses_eos: bool) -> dict[str, Any]:
    """The content of the phone's tokenizer.json, for a BPE tokenizer.

    `bos` is what goes before a text when a runner asks for BOS. Each of `aliases`, as a whole text, encodes to its id.
    `guesses_eos` says that a runner stops at the library's guess of EOS.
    """
    core = tokenizer.backend.backend_tokenizer
    source = json.loads(core.to_str())
    pipeline = Pipeline(
        steps_of(source["normalizer"], "normalizers"),
        steps_of(source["pre_tokenizer"], "pretokenizers"),
        core.normalizer.normalize_str if core.normalizer else str,
    )
    with_rows = [token for token in source["added_tokens"] if token["id"] < len(tokenizer)]
    runs = [token for token in with_rows if pipeline.is_run_of_spaces(token)]
    added = [token for token in with_rows if not pipeline.is_run_of_spaces(token)]
    kept = [token for token in added if not pipeline.needs_inlining(token) and token["id"] not in aliases.values()]
    if guesses_eos:
        kept = with_one_eos(tokenizer, kept)
    kept_ids = {token["id"] for token in kept}
    inlined = [token for token in added if token["id"] not in kept_ids]

    # TextLLMRunner samples among as many ids as the file has entries, so every id has one, and no id is past the rows.
    names = {index: f"<|unused_row_{index}|>" for index in range(len(tokenizer))}
    names |= {index: name for name, index in source["model"]["vocab"].items() if index < len(tokenizer)}
    names |= {token["id"]: token["content"] for token in kept + runs}
    names |= {token["id"]: pipeline.entry(token) for token in inlined}

    normalizers = [
        replace_matches(rf"\A{escape(alias)}\z", token["content"])
        for alias, index in aliases.items()
        for token in inlined
        if token["id"] == index
    ]
    normalizers += phone_normalizers(pipeline, inlined, runs)
    pre_tokenizers = phone_pre_tokenizers(pipeline.pre_tokenizers, [pipeline.piece(token) for token in inlined])
    if runs:
        pre_tokenizers.insert(0, cut_at(CUT))
    pre_tokenizers.append(cut_at(spelled_mark(source["pre_tokenizer"])))  # see runtime/tokenizer/controls.py
    return source | {
        "truncation": None,
        "padding": None,
        "added_tokens": sorted(kept, key=lambda token: token["id"]),
        "normalizer": sequence(normalizers, "normalizers"),
        "pre_tokenizer": sequence(pre_tokenizers, "pretokenizers"),
        "post_processor": bos_processor(names[bos[0]], bos[0]) if bos else None,
        "decoder": sequence(phone_decoders(steps_of(source["decoder"], "decoders")), "decoders"),
        "model": source["model"] | {"vocab": {name: index for index, name in names.items()}},
    }
