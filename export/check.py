"""The eager check, which a model must pass before it is lowered."""

from dataclasses import asdict, replace
from typing import Any

from eval.answers import check_answers
from eval.metrics import score
from eval.tasks import TaskRun
from export.recipe import Recipe
from export.work import Work, model_digest
from runtime import activations, ranks
from runtime.checkpoint.load import load_origin
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed
from runtime.layers import place
from runtime.model import Model, fork
from runtime.progress import stage

Figures = dict[str, Any]


def require(figures: Figures, recipe: Recipe) -> None:
    scores = {"the check text": figures["text"], "its own answers": figures["chat"] and figures["chat"]["score"]}
    for where, result in scores.items():
        if result and not result["kl"] <= recipe.max_kl:
            wider = f"-qmode {recipe.mode[0].replace('4', '8')}"
            remedies = f"--effort max, -G 32, --target-kl or {wider}" if recipe.scheme.bits < 8 else "--kv-bits 16"
            raise CheckFailed(
                f"KL from the float model is {result['kl']:.3f} on {where}, past --max-kl {recipe.max_kl}, "
                f"so the model was not lowered. Try {remedies}, or raise --max-kl."
            )


def float_reference(model: Model) -> tuple[str, Model]:
    """The float model, read afresh so that a faulty transform cannot hide. Failing that, the weights alone."""
    if (original := load_origin(model)) and not original.history:  # another tool's quantized model counts too
        place(original.decoder, model.decoder.device)
        return str(model.origin), original
    activations.clear(unrounded := fork(model.decoder))
    return "these weights with float activations (the float model was not found)", replace(model, decoder=unrounded)


def check(model: Model, windows: list[list[int]], tasks: TaskRun, work: Work) -> Figures:
    """The manifest's `check`."""
    engine, tokenizer, figures = EagerEngine(model.decoder), model.tokenizer, {}
    with stage("Eager check"):
        name, original = float_reference(model)
        work, reference = work.part("check", model_digest(original), windows), EagerEngine(original.decoder)
        text = work.keep("text", lambda: asdict(score(engine, windows, reference, len(tokenizer))))
    with stage("Chat check"):
        chat = work.keep("chat", lambda: (answers := check_answers(model, reference)) and asdict(answers))
    if tasks.names and ranks.rank() == 0:
        with stage("Tasks"):
            from eval.harness import metrics, run_tasks

            for label, scored in {"quantized": engine, "reference": reference}.items():
                figures[label] = metrics(run_tasks(scored, tokenizer, engine.context, tasks))
    return {"reference": name, "text": text, "chat": chat, "tasks": figures}
