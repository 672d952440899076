"""The token sequences that weights are solved on and that ranges are observed on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eval.data.documents import Document
from eval.tasks import TaskRun
from export.calibration import library, mix
from export.calibration.packing import PASSAGE, as_many_tokens, cut_samples
from export.calibration.self_written import write_samples
from export.calibration.user_data import file_documents, task_documents
from export.recipe.modes import EFFORTS
from export.recipe.settings import CalibrationOptions
from runtime.model.model import Model
from runtime.system.errors import Refusal
from runtime.system.marks import collective
from runtime.system.shares import one_for_each

BUILT_IN = "built-in texts and the model's own"
HELD_OUT = 8  # samples kept from the solver, on which the tool makes its own choices
RANGE_TOKENS, RANGE_PIECE = 2048, 64
LANGUAGE_SHARE = 3  # with --languages, the built-in text keeps one sample in this many, however much data the user has
FIRST_TOKENS = 256
RANGE_SAMPLES, RANGE_LENGTH = 32, 128  # all that is needed when no weight is fitted to data
SURVEY_SAMPLES, SURVEY_LENGTH = 24, 64
CHAT_TOKENS = 2048  # a chat may stretch the samples this far. Their attention takes memory as the square of that
KEPT = 32  # characters kept of a file for each token wanted; no tokenizer's tokens are as long on average


@dataclass(frozen=True)
class Calibration:
    samples: Tensor  # [count, length]
    held_out: Tensor
    own: Tensor  # the built-in mix
    source: str  # for people to read
    has_user_data: bool = False

    @property
    def survey(self) -> Tensor:
        """The starts of many samples: a quick look at every kind of text."""
        return self.samples[:SURVEY_SAMPLES, :SURVEY_LENGTH]

    def long_sequences(self, context: int) -> list[list[int]]:
        """Whole contexts, since ranges must hold to the last position. They are joined from pieces of many samples."""
        pools = [self.own, self.samples] if self.has_user_data else [self.own]
        places = torch.arange(-(-RANGE_TOKENS // context) * context)
        rows, columns = places // RANGE_PIECE, places % context
        streams = (pool[rows % len(pool), columns % pool.shape[1]] for pool in pools)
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
def built_in_samples(
    model: Model, count: int, length: int, seed: int, languages: Sequence[str] = (), on_policy: bool = True
) -> Tensor:
    """[count, length], in the shares of `mix`. Once a kind's texts are used up, the model writes more like them.

    `on_policy` includes the model's own prose and answers. Each of their positions takes a pass over all its weights.
    """
    kinds, tokenizer = mix.schedule(mix.shares(languages), count), model.tokenizer
    kinds = kinds if on_policy else list(map(mix.ready_made, kinds))
    given = {
        kind: list(cut_samples(library.documents(kind, tokenizer), tokenizer, wanted, length, seed))
        for kind, wanted in Counter(kinds).items()
    }
    samples = [given[kind].pop(0) if given[kind] else None for kind in kinds]
    missing = [kind for kind, sample in zip(kinds, samples, strict=True) if sample is None]
    written = iter(write_samples(model, missing, length, seed) if missing else ())
    return torch.stack([next(written) if sample is None else sample for sample in samples])


@collective
def gather(model: Model, options: CalibrationOptions, documents: list[Document], count: int) -> Calibration:
    """`count` samples' worth of tokens, and some held out. The built-in mix fills what the user's documents do not."""
    wanted, length = wanted_samples(model, options, count)
    given = user_samples(model, options, documents, count)
    longer = given.shape[1]
    total, held_out = as_many_tokens(wanted, length, longer), as_many_tokens(HELD_OUT, length, longer)
    if count:
        total = max(total, held_out + min(count, one_for_each()))  # each rank solves on samples of its own
    if options.languages:
        given = given[: total - total // LANGUAGE_SHARE]
    filling = max(total - len(given), as_many_tokens(RANGE_SAMPLES, min(length, RANGE_PIECE), longer))
    own = built_in_samples(model, filling, longer, options.seed, options.languages, on_policy=count > 0)
    pool = interleaved(given[:total], own[: max(0, total - len(given))])
    if not documents:
        source = BUILT_IN
    elif len(given) >= total:
        source = "your data"
    else:
        source = f"your data ({len(given)} samples), and {BUILT_IN}"
    if not count:
        return Calibration(pool, pool[-held_out:], own, source, bool(documents))
    return Calibration(pool[:-held_out], pool[-held_out:], own, source, bool(documents))


def interleaved(first: Tensor, second: Tensor) -> Tensor:
    """The rows of both, each spread evenly and in its own order, since some stages take only the first samples."""
    places = torch.cat([torch.arange(len(rows)) / len(rows) for rows in (first, second)])
    return torch.cat([first, second])[places.argsort(stable=True)]
