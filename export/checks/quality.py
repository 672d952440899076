"""The eager check: compares a quantized model with the float one, and adds the result to its history."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from eval.answers import check_answers
from eval.metrics import score, score_each
from export.checks.texts import CheckText, CheckTexts
from export.workspace.steps import Work, input_digest
from runtime.checkpoint.digests import model_digest
from runtime.checkpoint.origin import load_origin, load_reference
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model import activations
from runtime.model.layers import place
from runtime.model.model import Model, fork
from runtime.records.scores import Against, Answers, Check, Kind, Row, Score, Text
from runtime.records.serialization import from_json
from runtime.source import Source
from runtime.system.marks import collective
from runtime.system.progress import note, stage


@dataclass(frozen=True)
class Reference:
    model: Model
    name: str
    kind: Against


def find_reference(model: Model, given: Source | None) -> Reference:
    """The float model, read afresh so that a faulty transform cannot hide. Failing that, the weights alone."""
    found = load_reference(model, given) if given else load_origin(model)
    if found is None:
        activations.clear(unrounded := fork(model.decoder))
        return Reference(replace(model, decoder=unrounded), "these weights with float activations", Against.UNROUNDED)
    place(found.decoder, model.decoder.device)
    origin = found.history.origin if given else model.history.origin
    return Reference(found, str(origin), Against.IMPORTED if found.is_quantized else Against.FLOAT)


def stored_check(model: Model, texts: Sequence[CheckText]) -> Check | None:
    """The latest check of this very model against the float one that gates each of these texts."""
    now, context = model_digest(model), model.decoder.context
    for check in reversed(model.history.checks):
        holds = check.against is Against.FLOAT and check.model_digest == now and context <= (check.context or 0)
        if holds and all(check.gates(text.on, text.tokens) for text in texts):
            return check
    return None


def has_every_row(stored: Check, texts: CheckTexts) -> bool:
    """Whether a new check would have just the rows of this one, on as many tokens."""
    wanted = [(text.on, text.tokens) for text in (*texts.gated, *texts.openings)]
    found = [(row.on, row.score.tokens) for row in stored.all_rows() if row.on.kind is not Kind.ANSWERS]
    asked = (len(stored.chat.answers), stored.chat.conversations) if stored.chat else (0, None)
    return found == wanted and asked == (len(texts.questions), texts.conversations)


@collective
def score_texts(
    engine: EagerEngine, expected: EagerEngine, texts: CheckTexts, vocabulary: int, work: Work
) -> list[Row]:
    """A row for each text, the gated ones first."""
    starts = [text.windows[0] for text in texts.openings]
    whole = work.keep(
        "text", lambda: [asdict(score(engine, each.windows, expected, vocabulary)) for each in texts.gated]
    )
    brief = work.keep("openings", lambda: [asdict(each) for each in score_each(engine, starts, expected, vocabulary)])
    return [
        Row(text.on, Score(**figures), is_gated, text.is_partial)
        for group, scores, is_gated in ((texts.gated, whole, True), (texts.openings, brief, False))
        for text, figures in zip(group, scores, strict=True)
    ]


@collective
def check(model: Model, reference: Reference, texts: CheckTexts, work: Work) -> Check:
    """The checkpoint's own earlier check stands if it would only be repeated, or if the float model is gone."""
    if reference.kind is not Against.FLOAT and (stored := stored_check(model, texts.asked_for)):
        note(f"{model.history.origin} was not found, so the check that this checkpoint stores is used.")
        return stored
    stored = stored_check(model, texts.gated)
    if stored and stored.context == model.decoder.context and has_every_row(stored, texts):
        note("These weights and ranges were checked on these texts before, so that check is used.")
        return stored
    engine, expected, tokenizer = EagerEngine(model.decoder), EagerEngine(reference.model.decoder), model.tokenizer

    def answer() -> dict[str, Any] | None:
        answers = check_answers(model, expected, texts.questions, texts.conversations)
        return asdict(answers) if answers else None

    with stage("Eager check"):
        work = work.part("check", input_digest(model), input_digest(reference.model), texts)
        first, *rows = score_texts(engine, expected, texts, len(tokenizer), work)
    with stage("Chat check"):
        chat = work.keep("chat", answer)
    return Check(
        reference=reference.name,
        text=first.score,
        chat=from_json(Answers, chat) if chat else None,
        against=reference.kind,
        on=Text(first.on.name, first.on.key) if first.on.kind is Kind.FILE else Text(),
        model_digest=model_digest(model),
        context=model.decoder.context,
        is_partial=first.is_partial,
        rows=tuple(rows),
    )
