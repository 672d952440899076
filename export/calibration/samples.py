"""The token sequences that weights are solved on and that ranges are observed on."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from eval.data.chats import chat_sequences, for_model
from eval.data.documents import SEPARATOR, Document
from eval.tasks import TaskRun
from export.calibration.self_written import write_samples
from export.calibration.user_data import file_documents, passages, task_documents
from export.recipe.modes import EFFORTS
from export.recipe.settings import CalibrationOptions
from runtime.model.model import Model
from runtime.system.errors import Refusal
from runtime.system.marks import collective
from runtime.system.shares import one_for_each
from runtime.tokenizer.tokenizer import Tokenizer

HELD_OUT = 8  # samples kept from the solver, on which the tool makes its own choices
RANGE_TOKENS = 2048
FIRST_TOKENS = 256
RANGE_SAMPLES, RANGE_LENGTH = 16, 128  # all that is needed when no weight is fitted to data
CHAT_TOKENS = 2048  # a chat may stretch the samples this far. Their attention takes memory as the square of that
PASSAGE = 8  # characters for each token of a sample, so a passage is a few samples' worth
KEPT = 32  # characters kept of a file for each token wanted; no tokenizer's tokens are as long on average


@dataclass(frozen=True)
class Calibration:
    samples: Tensor  # [count, length]
    held_out: Tensor
    own: Tensor  # written by the model, in both plain text and its chat template
    source: str  # for people to read
    has_user_data: bool = False

    def long_sequences(self, context: int) -> list[list[int]]:
        """Samples joined end to end to fill whole contexts, since ranges must hold to the last position."""
        pools = [self.own, self.samples] if self.has_user_data else [self.own]
        wanted = -(-RANGE_TOKENS // context) * context
        streams = (pool.flatten().repeat(-(-wanted // pool.numel()))[:wanted] for pool in pools)
        return [sequence for stream in streams for sequence in stream.view(-1, context).tolist()]


def user_documents(options: CalibrationOptions) -> list[Document]:
    """Read before the model is, so that a bad file is refused at once."""
    documents: list[Document] = []
    if options.data:
        most = options.samples or max(effort.samples for effort in EFFORTS.values())
        length = options.seq_length
        budget = KEPT * max(most + HELD_OUT, RANGE_SAMPLES) * length
        documents += file_documents(str(options.data), PASSAGE * length, budget, options.seed)
    if (prompt := options.prompt) is not None:
        if not prompt.strip() or prompt != prompt.encode(errors="replace").decode():
            raise Refusal("--calibration_prompt must be some text, in UTF-8.")
        documents.append(prompt)
    if options.tasks:
        for task in TaskRun(options.tasks, options.include_path).load().values():
            documents += task_documents(task, options.task_documents)
    return documents


def cut_samples(
    documents: list[Document], tokenizer: Tokenizer, count: int, length: int, seed: int, longest: int | None = None
) -> Tensor:
    """Up to `count` samples of `length` tokens, drawn evenly from the documents. Only those drawn are tokenized.

    A chat is never cut from its system prompt. If one is longer than `length`, the samples are as long as it is,
    up to `longest`, and there are fewer of them.
    """
    rng, tokens = random.Random(seed), count * length
    parts = list(passages((for_model(document, tokenizer) for document in documents), PASSAGE * length))
    rng.shuffle(parts)
    drawn: list[tuple[list[int], bool]] = []  # ids, and whether they are a chat's
    room = tokens
    for part in parts:
        if room <= 0:
            break
        if isinstance(part, str):
            sequences = [tokenizer.encode(part + SEPARATOR)]
        else:
            sequences = chat_sequences(part, tokenizer, longest or length)
        drawn += [(ids, not isinstance(part, str)) for ids in sequences]
        room -= sum(map(len, sequences))
    longer = max([length, *(len(ids) for ids, is_chat in drawn if is_chat)])
    rng.shuffle(drawn)  # the parts of a long chat lie together
    samples = pack(drawn, tokenizer.prefix, longer)
    return torch.tensor(samples[: as_many_tokens(count, length, longer)], dtype=torch.long).view(-1, longer)


def pack(drawn: list[tuple[list[int], bool]], prefix: list[int], length: int) -> list[list[int]]:
    """Text runs on from one sample into the next. A chat that does not fit starts again in the next."""
    samples: list[list[int]] = []
    current: list[int] = []
    for ids, is_chat in drawn:
        while ids:
            if not current and not is_chat and ids[: len(prefix)] != prefix:
                current = list(prefix)
            room = length - len(current)
            current += ids[:room]
            ids = ids if is_chat and len(ids) > room else ids[room:]
            if len(current) == length:
                samples.append(current)
                current = []
    if current:  # the last few tokens count too: repeat them to fill a sample
        samples.append((current * length)[:length])
    return samples


def as_many_tokens(count: int, length: int, longer: int) -> int:
    """How many samples of `longer` tokens stand for `count` of `length`."""
    return math.ceil(count * length / longer)


def wanted_samples(model: Model, options: CalibrationOptions, count: int) -> tuple[int, int]:
    """How many, with those held out, and of what length. With a `count` of 0, they are for the ranges alone."""
    length = min(options.seq_length, model.decoder.context)
    return (count + HELD_OUT, length) if count else (RANGE_SAMPLES, min(length, RANGE_LENGTH))


def user_samples(model: Model, options: CalibrationOptions, documents: list[Document], count: int) -> Tensor:
    """Those that the documents supply. Even if that is none, the result's width is that of every sample."""
    wanted, length = wanted_samples(model, options, count)
    longest = min(model.decoder.context, max(length, CHAT_TOKENS))
    return cut_samples(documents, model.tokenizer, wanted, length, options.seed, longest)


@collective
def gather(model: Model, options: CalibrationOptions, documents: list[Document], count: int) -> Calibration:
    """`count` samples' worth of tokens, and some held out. The model writes what the user's documents do not supply."""
    wanted, length = wanted_samples(model, options, count)
    given = user_samples(model, options, documents, count)
    longer = given.shape[1]
    total, held_out = as_many_tokens(wanted, length, longer), as_many_tokens(HELD_OUT, length, longer)
    if count:
        total = max(total, held_out + min(count, one_for_each()))  # each rank solves on samples of its own
    written = max(total - len(given), as_many_tokens(RANGE_SAMPLES, length, longer))
    own = write_samples(model, written, longer, options.seed)
    pool = torch.cat([given, own])[:total]
    if not documents:
        source = "the model"
    elif len(given) == total:
        source = "your data"
    else:
        source = f"your data ({len(given)} samples) and the model"
    return Calibration(pool[:-held_out] if count else pool, pool[-held_out:], own, source, bool(documents))
