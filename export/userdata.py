"""Reads calibration documents from a user's file or from lm-eval tasks."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime.errors import Refusal
from runtime.files import read_text
from runtime.tokenizer import Message, Tokenizer

Document = str | list[Message]


def read_documents(given: str) -> list[Document]:
    """A `.jsonl` file has a document on each line; any other file is one text.

    ExecuTorch's flag of this name takes a literal prompt, so words that cannot be a file name are that.
    """
    path = Path(given)
    if " " in given and not re.search(r"\.\w{2,6}$|^[.~]*/", given) and not os.path.exists(given):
        return [given]
    text = read_text(path)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    return [parse_line(line, f"{path}, line {n}") for n, line in enumerate(text.split("\n"), 1) if line.strip()]


def parse_line(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise Refusal(f"{where} is not valid JSON ({error.msg}). Put one whole record on each line.") from error
    if isinstance(record, dict):
        record = record.get("messages", record.get("text"))
    if isinstance(record, str) or (isinstance(record, list) and record and all(map(is_message, record))):
        return record
    raise Refusal(f'{where} must be {{"text": "..."}} or {{"messages": [{{"role": "...", "content": "..."}}]}}.')


def is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))


def task_documents(task: Any, limit: int | None) -> Iterator[Document]:
    """A task's prompts with their answers, from a split that it is not scored on."""
    if task.has_training_docs():
        docs = task.training_docs()
    elif task.has_validation_docs() and task.has_test_docs():
        docs = task.validation_docs()
    else:
        raise Refusal(f"The task {task.task_name} has only the split that it is scored on. Calibrate on another.")
    for doc, _ in zip(docs, range(limit or len(docs)), strict=False):
        prompt, answer = task.doc_to_text(doc), task.doc_to_target(doc)
        if not isinstance(prompt, str):  # the choices are the contexts, as in Winogrande
            prompt = task.doc_to_choice(doc)[prompt]
        answer = answer[0] if isinstance(answer, list) else answer
        if isinstance(answer, int) and task.config.doc_to_choice:
            answer = task.doc_to_choice(doc)[answer]
        yield f"{prompt}{task.config.target_delimiter}{answer}" if prompt else str(answer)


def encode_document(document: Document, tokenizer: Tokenizer) -> list[int]:
    if isinstance(document, str):
        return tokenizer.encode(document + "\n\n") if document.strip() else []
    return tokenizer.encode_chat(document, ask=False)
