"""The token sequences that weights are solved on and that ranges are observed on."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from eval.tasks import TaskRun
from export.recipe import Recipe
from export.selftext import write_samples
from export.userdata import Document, encode_document, read_documents, task_documents
from runtime.errors import Refusal
from runtime.model import Model
from runtime.tokenizer import Tokenizer

HELD_OUT = 8  # samples kept from the solver, on which the tool makes its own choices
RANGE_TOKENS = 2048
FIRST_TOKENS = 256
RANGE_SAMPLES, RANGE_LENGTH = 16, 128  # all that is needed when no weight is fitted to data


@dataclass(frozen=True)
class Calibration:
    samples: Tensor  # [count, length]
    held_out: Tensor
    own: Tensor  # written by the model, in both plain text and its chat template
    source: str

    def long_sequences(self, context: int) -> list[list[int]]:
        """Samples joined end to end to fill whole contexts, since ranges must hold to the last position."""
        pools = [self.own] if self.source == "the model" else [self.own, self.samples]
        wanted = -(-RANGE_TOKENS // context) * context
        streams = (pool.flatten().repeat(-(-wanted // pool.numel()))[:wanted] for pool in pools)
        return [sequence for stream in streams for sequence in stream.view(-1, context).tolist()]


def user_documents(recipe: Recipe) -> list[Document]:
    """Read before the model is, so that a bad file is refused at once."""
    documents = read_documents(recipe.calibration_data) if recipe.calibration_data else []
    if recipe.calibration_tasks:
        for task in TaskRun(recipe.calibration_tasks, recipe.include_path).load().values():
            documents += task_documents(task, recipe.calibration_limit)
    if recipe.calibration_data and not any(d.strip() if isinstance(d, str) else d for d in documents):
        raise Refusal(f"{recipe.calibration_data} holds no text.")
    return documents


def cut_samples(documents: list[Document], tokenizer: Tokenizer, count: int, length: int, seed: int) -> Tensor:
    """Up to `count` samples, drawn evenly from the documents. Only those drawn are tokenized."""
    rng, span = random.Random(seed), 8 * length  # characters; a few samples' worth
    parts: list[Document] = []
    for document in documents:
        parts += (
            [document[at : at + span] for at in range(0, len(document), span)]
            if isinstance(document, str)
            else [document]
        )
    rng.shuffle(parts)
    samples: list[list[int]] = []
    current: list[int] = []
    for part in parts:
        ids = encode_document(part, tokenizer)
        while ids and len(samples) < count:
            if not current and ids[: len(tokenizer.prefix)] != tokenizer.prefix:
                current = list(tokenizer.prefix)
            room = length - len(current)
            current, ids = current + ids[:room], ids[room:]
            if len(current) == length:
                samples.append(current)
                current = []
        if len(samples) == count:
            break
    if current and len(samples) < count:  # the last few tokens count too: repeat them to fill a sample
        samples.append((current * length)[:length])
    return torch.tensor(samples, dtype=torch.long).view(-1, length)


def gather(model: Model, recipe: Recipe, documents: list[Document], count: int) -> Calibration:
    """`count` samples, and some held out. The model writes whatever the user's documents do not supply."""
    length = min(recipe.calibration_seq_length, model.decoder.context, *(() if count else (RANGE_LENGTH,)))
    total = count + HELD_OUT if count else RANGE_SAMPLES
    given = cut_samples(documents, model.tokenizer, total, length, recipe.seed)
    own = write_samples(model, max(total - len(given), RANGE_SAMPLES), length, recipe.seed)
    pool = torch.cat([given, own])[:total]
    source = (
        "the model"
        if not documents
        else "your data"
        if len(given) == total
        else f"your data ({len(given)} samples) and the model"
    )
    return Calibration(pool[:count] if count else pool, pool[-HELD_OUT:], own, source)
