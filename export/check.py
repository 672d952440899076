"""The eager check, which a model must pass before it is lowered."""

from dataclasses import dataclass

from eval.answers import Answers, check_answers
from eval.metrics import Score, score
from export.recipe import Recipe
from runtime import activations
from runtime.checkpoint.load import load_model
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed, Refusal
from runtime.model import Model, fork
from runtime.progress import stage


@dataclass(frozen=True)
class Check:
    reference: str
    text: Score
    chat: Answers | None

    def require(self, recipe: Recipe) -> None:
        for where, result in {"the check text": self.text, "its own answers": self.chat and self.chat.score}.items():
            if result and result.kl is not None and not result.kl <= recipe.max_kl:
                remedies = (
                    "--effort max, -G 32, --target-kl or -qmode 16a8w" if recipe.scheme.bits < 8 else "--kv-bits 16"
                )
                raise CheckFailed(
                    f"KL from the float model is {result.kl:.3f} on {where}, past --max-kl {recipe.max_kl}, "
                    f"so the model was not lowered. Try {remedies}, or raise --max-kl."
                )


def float_reference(model: Model) -> tuple[str, EagerEngine]:
    """The float model, read afresh so that a faulty transform cannot hide. Failing that, the weights alone."""
    if model.origin:
        try:
            original = load_model(model.origin, model.decoder.context)
            if not original.is_quantized:
                return model.origin, EagerEngine(original.decoder.to(model.decoder.norm.weight.device))
        except Refusal:
            pass  # a quantized checkpoint may have been moved away from its float model
    unrounded = fork(model.decoder)
    activations.clear(unrounded)
    return "these weights with float activations (the float model was not found)", EagerEngine(unrounded)


def check(model: Model, windows: list[list[int]]) -> Check:
    with stage("Eager check"):
        name, reference = float_reference(model)
        text = score(EagerEngine(model.decoder), windows, reference, len(model.tokenizer))
    with stage("Chat check"):
        return Check(name, text, check_answers(model, reference))
