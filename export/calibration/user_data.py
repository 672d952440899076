"""Draws calibration documents from a user's file or from lm-eval tasks."""

import heapq
import os
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from eval.data.documents import Document, flattened, read_documents
from runtime.system.errors import Refusal


def file_documents(given: str, span: int, budget: int, seed: int) -> list[Document]:
    """About `budget` characters of chats, and of passages of up to `span`, drawn evenly from the file."""
    path = Path(given).expanduser()
    if not os.path.lexists(path) and len(given.split()) > 1:  # ExecuTorch's flag of this name takes a prompt
        raise Refusal(f"Cannot read {given}: there is no such file. To give the text itself, use --calibration_prompt.")
    documents = draw(passages(read_documents(path), span), budget, seed)
    if not documents:
        raise Refusal(f"{given} holds no text.")
    return documents


def passages(documents: Iterable[Document], span: int) -> Iterator[Document]:
    """Each chat whole, and each text in passages of up to `span` characters."""
    for document in documents:
        if isinstance(document, str):
            cut = (document[start : start + span] for start in range(0, len(document), span))
            yield from filter(str.strip, cut)
        else:
            yield document


def draw(documents: Iterable[Document], budget: int, seed: int) -> list[Document]:
    """Reservoir sampling: each gets a random rank, and the lowest is dropped while the rest fill the budget."""
    rng, total = random.Random(seed), 0
    kept: list[tuple[float, int, int, Document]] = []  # a heap of rank, place in the file, characters, and document
    for place, document in enumerate(documents):
        size = len(document if isinstance(document, str) else flattened(document))
        heapq.heappush(kept, (rng.random(), place, size, document))
        total += size
        while total - kept[0][2] >= budget:
            total -= heapq.heappop(kept)[2]
    return [document for *_, document in sorted(kept, key=lambda entry: entry[1])]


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
