"""Writes `halfbyte.json`, by which the chat library opens a bundle's shipped files. docs/bundle.md has its keys."""

from pathlib import Path
from typing import Any

from export.app.chat_proof import CompiledTemplate
from export.app.checksum import checksum
from runtime import bundle
from runtime.records.phone_text import PhoneText
from runtime.records.program import Program
from runtime.records.serialization import to_json
from runtime.system.files import write_json
from runtime.tokenizer.tokenizer import Tokenizer

INDEX_VERSION = 1


def describe(path: Path) -> dict[str, Any]:
    return {"name": path.name, "bytes": path.stat().st_size, "checksum": checksum(path), "sha256": bundle.sha256(path)}


def describe_program(folder: Path, program: Program) -> dict[str, Any]:
    has_twin = program.host_file != program.phone_file and (folder / program.host_file).exists()
    return {
        "soc": program.required_soc,
        "file": describe(folder / program.phone_file),
        "emulator": describe(folder / program.host_file) if has_twin else None,
        "runtime": program.runtime_needed(),
    }


def write_index(
    folder: Path, program: Program, tokenizer: Tokenizer, text: PhoneText, template: CompiledTemplate
) -> None:
    added = tokenizer.backend.added_tokens_decoder
    content = {
        "format_version": INDEX_VERSION,
        "programs": [describe_program(folder, program)],
        "tokenizer": describe(folder / text.tokenizer_file),
        "token_count": len(tokenizer),
        "longest_token_bytes": max(len(name.encode()) for name in tokenizer.backend.get_vocab()),
        "silent_tokens": sorted(index for index, token in added.items() if token.special),
        "special_names": tokenizer.special_names,
        "markup_names": tokenizer.markup_names,
        "drops_first_space": tokenizer.drops_first_space,
    }
    chat = {"chat": to_json(template.form)} if template.form else {"no_chat": " ".join(template.limits)}
    write_json(folder / bundle.INDEX, content | chat)
