"""The eager check: compares a quantized model with the float one, and adds the result to its history."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from eval.answers import check_answers
from eval.metrics import score
from eval.tasks import TaskRun
from export.recipe.settings import CheckOptions
from export.workspace.steps import Work, file_digest, input_digest
from runtime.checkpoint.digests import digest, model_digest
from runtime.checkpoint.origin import load_origin, load_reference
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model import activations
from runtime.model.layers import place
from runtime.model.model import Model, fork
from runtime.records.scores import Against, Answers, Check, Score, Text
from runtime.records.serialization import from_json
from runtime.source import Source
from runtime.system import ranks
from runtime.system.marks import collective
from runtime.system.privacy import last_name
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


def describe_text(path: Path | None, windows: list[list[int]]) -> Text:
    if path is None:
        return Text()
    return Text(last_name(path), digest(windows) if path.is_fifo() else file_digest(path).hex())


def stored_check(model: Model, text: Text, windows: list[list[int]]) -> Check | None:
    """The latest check of this very model against the float one, on any text unless the user names one."""
    tokens = sum(len(window) - 1 for window in windows)
    now, context = model_digest(model), model.decoder.context
    for check in reversed(model.history.checks):
        holds = check.against is Against.FLOAT and check.model_digest == now and context <= (check.context or 0)
        if holds and (text.digest is None or (text.digest == check.on.digest and check.covers(tokens))):
            return check
    return None


@collective
def check(
    model: Model,
    reference: Reference,
    options: CheckOptions,
    text: Text,
    windows: list[list[int]],
    tasks: TaskRun,
    work: Work,
) -> Check:
    """Without the float model, the checkpoint's own earlier check stands, if nothing that it covers has changed."""
    if reference.kind is not Against.FLOAT and not tasks.names and (stored := stored_check(model, text, windows)):
        note(f"{model.history.origin} was not found, so the check that this checkpoint stores is used.")
        return stored
    engine, expected, tokenizer = EagerEngine(model.decoder), EagerEngine(reference.model.decoder), model.tokenizer
    with stage("Eager check"):
        work = work.part("check", input_digest(model), input_digest(reference.model), windows)
        scored = work.keep("text", lambda: asdict(score(engine, windows, expected, len(tokenizer))))
    with stage("Chat check"):
        chat = work.keep("chat", lambda: (answers := check_answers(model, expected)) and asdict(answers))
    figures = {}
    if tasks.names and ranks.is_first():
        with stage("Tasks"):
            from eval.harness import metrics, run_tasks

            for label, each in {"quantized": engine, "reference": expected}.items():
                figures[label] = metrics(run_tasks(each, tokenizer, engine.context, tasks))
    return Check(
        reference=reference.name,
        text=Score(**scored),
        chat=from_json(Answers, chat) if chat else None,
        tasks=figures,
        against=reference.kind,
        on=text,
        model_digest=model_digest(model),
        context=model.decoder.context,
        is_partial=options.windows is not None and len(windows) >= options.windows,
    )
