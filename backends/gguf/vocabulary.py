"""A tokenizer as GGUF's metadata.

llama.cpp does not read a tokenizer's rules from the file. It has two kinds of BPE, and knows each rule for cutting a
text into words by a name. So the rules in tokenizer.json are matched against those, and any others are refused.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from backends.gguf.backend import NormalForm
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer

Step = dict[str, Any]  # of a normalizer or a pre-tokenizer
Metadata = dict[str, Any]

SPACE = "▁"  # SentencePiece's
BYTE = re.compile(r"<0x[0-9A-F]{2}>")
IDLE_MERGE = "\x01 \x01"  # the file must list a merge, and no byte is spelled so

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SIGNS = r" ?[^\s\p{L}\p{N}]+"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"


def either(*patterns: str) -> str:
    return "|".join(patterns)


def cased_words(ending: str) -> str:
    return either(f"{LEAD}{UPPER}*{LOWER}+{ending}", f"{LEAD}{UPPER}+{LOWER}*{ending}")


# By the patterns that cut a text in turn, llama.cpp's name for them.
WORD_RULES: dict[tuple[str, ...], str] = {
    (GPT2_WORDS,): "gpt-2",
    (DIGIT, GPT2_WORDS): "smollm",
    (either(CONTRACTIONS, LEAD + r"\p{L}+", DIGITS, SIGNS + r"[\r\n]*", BLANKS),): "dbrx",
    (either(CONTRACTIONS, LEAD + r"\p{L}+", DIGIT, SIGNS + r"[\r\n]*", BLANKS),): "qwen2",
    (either(CONTRACTIONS, LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", BLANKS),): "qwen35",
    (either(cased_words(""), DIGIT, SIGNS + r"[\r\n/]*", BLANKS),): "tekken",
    (either(cased_words(f"{CONTRACTIONS}?"), DIGITS, SIGNS + r"[\r\n/]*", BLANKS),): "gpt-4o",
}
WHOLE_WORDS = {"dbrx": "llama-bpe"}  # the same rule, where a word that is in the vocabulary skips the merges
# Special tokens swallow the spaces after them only in a model with this name, which must then have these tokens.
STRIPPING_NAME, STRIPPING_NEEDS = "phi3", {"<unk>", "<s>", "</s>", "<|endoftext|>"}


@dataclass(frozen=True)
class Vocabulary:
    metadata: Metadata
    normal_form: NormalForm | None  # which the app must give its texts


def unsupported(what: str) -> Refusal:
    return Refusal(f"llama.cpp has no tokenizer like this model's: {what}. Use -qmode 8da4w or 16a4w.")


def steps_of(stage: Step | None, key: str) -> list[Step]:
    if stage is None:
        return []
    return [step for inner in stage[key] for step in steps_of(inner, key)] if stage["type"] == "Sequence" else [stage]


def word_patterns(steps: list[Step]) -> tuple[str, ...]:
    patterns = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_WORDS] if step["use_regex"] else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} | {
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Removed",
                "invert": True,
            }:
                patterns.append(pattern)
            case _:
                raise unsupported(f"its pre-tokenizer has a {step['type']} step")
    return tuple(patterns)


def byte_level(model: Step, normalizers: list[Step], splitters: list[Step]) -> Metadata:
    if normalizers:
        raise unsupported(f"its normalizer has a {normalizers[0]['type']} step")
    if (name := WORD_RULES.get(word_patterns(splitters))) is None:
        raise unsupported("its pattern for words is not one of " + ", ".join(WORD_RULES.values()))
    return {
        "model": "gpt2",
        "pre": WHOLE_WORDS.get(name, name) if model["ignore_merges"] else name,
        "merges": [" ".join(pair) for pair in model["merges"]] or [IDLE_MERGE],
    }


def sentencepiece(model: Step, steps: list[Step], tokens: list[str]) -> Metadata:
    """This kind joins the pair whose result has the highest score, so a token scores by its earliest merge."""
    adds_space = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds_space = True
            case {"type": "Metaspace", "replacement": "▁"}:
                adds_space |= step["prepend_scheme"] != "never"
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                pass
            case {"type": "Split", "pattern": {"String": " "}}:  # by then no space is left
                pass
            case _:
                raise unsupported(f"it has a {step['type']} step")
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}


def listed_tokens(content: Step, tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    """Each id's text and type."""
    model = content["model"]
    entries = {
        index: (text, TokenType.BYTE if model["byte_fallback"] and BYTE.fullmatch(text) else TokenType.NORMAL)
        for text, index in model["vocab"].items()
    }
    for token in content["added_tokens"]:
        index, text = token["id"], token["content"]
        if token["special"] or index in tokenizer.stop_ids:
            entries[index] = text, TokenType.CONTROL
        elif not (index in entries and (SPACE in text or entries[index][1] == TokenType.BYTE)):  # else it is decoded
            entries[index] = text, TokenType.USER_DEFINED
    listed = [entries.get(index, (f"[unused {index}]", TokenType.UNUSED)) for index in range(len(tokenizer))]
    return [text for text, _ in listed], [int(kind) for _, kind in listed]


def special_ids(tokenizer: Tokenizer) -> Metadata:
    """The file has three places for stop tokens. llama.cpp knows more of them by name, and verification asks it."""
    backend = tokenizer.backend
    first = backend.eos_token_id, tokenizer.end_of_turn()  # templates write the first as `eos_token`
    stops = dict.fromkeys(stop for stop in (*first, *tokenizer.stop_ids) if stop in tokenizer.stop_ids)
    ids: dict[str, int | None] = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    ids["fim_pad"] = ids.get("eos")  # it stops at this one too, and would otherwise pick one by name
    ids |= {"bos": backend.bos_token_id, "unknown": backend.unk_token_id}
    return {f"{name}_token_id": index for name, index in ids.items() if index is not None}


def describe_tokenizer(tokenizer: Tokenizer) -> Vocabulary:
    content = json.loads(tokenizer.backend.backend_tokenizer.to_str())
    model = content["model"]
    if model["type"] != "BPE":
        raise unsupported(f"it is {model['type']}, and only BPE is written")
    normalizers = steps_of(content["normalizer"], "normalizers")
    splitters = steps_of(content["pre_tokenizer"], "pretokenizers")
    composes = {"type": "NFC"} in normalizers
    normalizers = [step for step in normalizers if step["type"] != "NFC"]
    tokens, types = listed_tokens(content, tokenizer)
    if any(step["type"] == "ByteLevel" for step in splitters):
        keys = byte_level(model, normalizers, splitters)
    elif model["byte_fallback"]:
        keys = sentencepiece(model, normalizers + splitters, tokens)
    else:
        raise unsupported("it has no tokens for single bytes")
    keys |= {"tokens": tokens, "token_type": types, "add_bos_token": bool(tokenizer.prefix), "add_eos_token": False}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | special_ids(tokenizer)).items()}
    if tokenizer.can_chat:
        metadata["tokenizer.chat_template"] = tokenizer.template()
        if isinstance(templates := tokenizer.backend.chat_template, dict) and "tool_use" in templates:
            metadata["tokenizer.chat_template.tool_use"] = templates["tool_use"]
            metadata["tokenizer.chat_templates"] = ["tool_use"]
    if any(token["rstrip"] for token in content["added_tokens"]) and set(tokens) >= STRIPPING_NEEDS:
        metadata["general.name"] = STRIPPING_NAME
    return Vocabulary(metadata, "NFC" if composes else None)
