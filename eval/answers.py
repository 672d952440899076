"""Scores a model on its own chat answers. A model can have a good perplexity and still talk in circles."""

from collections.abc import Sequence
from dataclasses import dataclass

from eval.metrics import Score, score
from runtime.batch import Script, write_batch
from runtime.engine import EagerEngine, Engine
from runtime.layers import densify
from runtime.model import Model, fork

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


def follow(prompt: Sequence[int]) -> Script:
    for token in prompt:
        chosen = yield token
    while True:
        chosen = yield chosen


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
    decoder, lengths = fork(model.decoder), [len(prompt) for prompt in prompts.values()]
    densify(decoder)
    length, scripts = min(max(lengths) + ANSWER_TOKENS, context), [follow(prompt) for prompt in prompts.values()]
    rows = write_batch(decoder, scripts, length, lambda logits: logits[:, : len(tokenizer)].argmax(-1), min(lengths))
    answers, windows = [], []
    for question, start, row in zip(prompts, lengths, rows.tolist(), strict=True):
        end = next((at for at in range(start, length) if row[at] in tokenizer.stop_ids), length)
        answers.append(Answer(question, tokenizer.decode(row[start:end]), ends_in_loop(row[start:end])))
        windows.append(row[: end + 1])
    return Answers(answers, score(EagerEngine(decoder), windows, reference, len(tokenizer), skip=lengths))
