"""The eager check, which a model must pass before it is lowered."""

from dataclasses import dataclass

from eval.answers import Answers, check_answers
from eval.metrics import Score, score
from eval.tasks import TaskRun
from export.recipe import Recipe
from runtime import activations
from runtime.checkpoint.load import load_origin
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed
from runtime.model import Model, fork
from runtime.progress import stage


@dataclass(frozen=True)
class Check:
    reference: str
    text: Score
    chat: Answers | None
    tasks: dict[str, dict[str, dict[str, float]]]  # lm-eval's figures for "quantized" and "reference"

    def require(self, recipe: Recipe) -> None:
        for where, result in {"the check text": self.text, "its own answers": self.chat and self.chat.score}.items():
            if result and result.kl is not None and not result.kl <= recipe.max_kl:
                wider = f"-qmode {recipe.mode[0].replace('4', '8')}"
                remedies = f"--effort max, -G 32, --target-kl or {wider}" if recipe.scheme.bits < 8 else "--kv-bits 16"
                raise CheckFailed(
                    f"KL from the float model is {result.kl:.3f} on {where}, past --max-kl {recipe.max_kl}, "
                    f"so the model was not lowered. Try {remedies}, or raise --max-kl."
                )


def float_reference(model: Model) -> tuple[str, EagerEngine]:
    """The float model, read afresh so that a faulty transform cannot hide. Failing that, the weights alone."""
    if (original := load_origin(model)) and not original.history:  # another tool's quantized model counts too
        return str(model.origin), EagerEngine(original.decoder.to(model.decoder.norm.weight.device))
    unrounded = fork(model.decoder)
    activations.clear(unrounded)
    return "these weights with float activations (the float model was not found)", EagerEngine(unrounded)


def check(model: Model, windows: list[list[int]], tasks: TaskRun) -> Check:
    engine, figures = EagerEngine(model.decoder), {}
    with stage("Eager check"):
        name, reference = float_reference(model)
        text = score(engine, windows, reference, len(model.tokenizer))
    with stage("Chat check"):
        chat = check_answers(model, reference)
    if tasks.names:
        with stage("Tasks"):
            from eval.harness import metrics, run_tasks

            for label, scored in {"quantized": engine, "reference": reference}.items():
                figures[label] = metrics(run_tasks(scored, model.tokenizer, engine.context, tasks))
    return Check(name, text, chat, figures)
