"""Scores a model on its own chat answers. A model can have a good perplexity and still talk in circles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eval.metrics import Score, score
from runtime.engines.engine import Engine, Script
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.model import Model
from runtime.system import collectives
from runtime.system.marks import collective

# Written for this project; never calibrated on.
QUESTIONS = (
    "Why does ice float on water?",
    "Suggest a name for a bakery, and say why.",
    "How do I remove a coffee stain from a shirt?",
    "Write a limerick about a forgetful owl.",
    "What is the difference between a lake and a pond?",
    "Show me a shell command that finds large files.",
)
ANSWER_TOKENS = 48
LOOP_REPEATS, LOOP_TOKENS = 3, 16  # a loop is a phrase said this often, over at least this many tokens


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    loops: bool
    reference: str  # the reference model's own answer


@dataclass(frozen=True)
class Answers:
    answers: list[Answer]
    score: Score


def ends_in_loop(tokens: Sequence[int]) -> bool:
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        span = max(LOOP_REPEATS * period, LOOP_TOKENS)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False


def answering(prompt: Sequence[int], answer: list[int], finished: Callable[[list[int]], bool]) -> Script:
    """Supplies the prompt, then collects the model's own tokens in `answer` until it is finished."""
    for token in prompt:
        chosen = yield token
    answer.append(chosen)
    while not finished(answer):
        answer.append((yield answer[-1]))


@collective
def check_answers(model: Model, reference: Engine) -> Answers | None:
    """Answer greedily, and compare the two models along those answers. None if no question fits the context."""
    tokenizer, context = model.tokenizer, model.decoder.context
    asked = {
        question: tokenizer.encode_chat([{"role": "user", "content": question}])
        if tokenizer.can_chat
        else tokenizer.prefix + tokenizer.encode(f"Question: {question}\nAnswer:")
        for question in QUESTIONS
    }
    prompts = {question: prompt for question, prompt in asked.items() if len(prompt) < context}
    if not prompts:
        return None
    engine, lengths = EagerEngine(model.decoder), [len(prompt) for prompt in prompts.values()]

    def answer(writer: Engine) -> list[list[int]]:
        written: list[list[int]] = [[] for _ in prompts]
        pairs = zip(prompts.values(), written, strict=True)
        scripts = [answering(prompt, ids, lambda ids: ids[-1] in tokenizer.stop_ids) for prompt, ids in pairs]
        writer.write(scripts, lengths, min(max(lengths) + ANSWER_TOKENS, context), len(tokenizer))
        return written

    rows = list(zip(prompts, *collectives.parallel_map(answer, [engine, reference]), strict=True))
    answers = [Answer(q, tokenizer.decode(ours), ends_in_loop(ours), tokenizer.decode(its)) for q, ours, its in rows]
    windows = [prompts[question] + ours for question, ours, _ in rows]
    return Answers(answers, score(engine, windows, reference, len(tokenizer), skip=lengths))
