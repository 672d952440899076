"""Scores a model on its own chat answers. A model can have a good perplexity and still talk in circles."""

from collections.abc import Callable, Sequence

from eval.metrics import score
from eval.questions import ANSWER_TOKENS, Question, built_in_questions
from runtime.engines.engine import Engine, Script
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.model import Model
from runtime.records.scores import Answer, Answers
from runtime.system import collectives
from runtime.system.marks import collective

LOOP_REPEATS, LOOP_TOKENS = 3, 16  # a loop is a phrase said this often, over at least this many tokens
BATCH_TOKENS = 2048  # of the prompts that are answered side by side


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
def check_answers(
    model: Model, reference: Engine, questions: Sequence[Question] | None = None, conversations: str | None = None
) -> Answers | None:
    """Answer greedily, and compare the two models along those answers. None if no question fits the context.

    `conversations` is the digest of the user's, if the questions are from those. Then no answer's words are kept.
    """
    tokenizer, context = model.tokenizer, model.decoder.context
    if questions is None:
        questions = built_in_questions(tokenizer, context)
    if not questions:
        return None
    engine, prompts = EagerEngine(model.decoder), [question.prompt for question in questions]
    lengths = [len(prompt) for prompt in prompts]
    rows = max(BATCH_TOKENS // max(lengths), 1)

    def answer(writer: Engine) -> list[list[int]]:
        written: list[list[int]] = [[] for _ in prompts]
        pairs = zip(prompts, written, strict=True)
        scripts = [answering(prompt, ids, lambda ids: ids[-1] in tokenizer.stop_ids) for prompt, ids in pairs]
        for start in range(0, len(scripts), rows):
            batch = slice(start, start + rows)
            length = min(max(lengths[batch]) + ANSWER_TOKENS, context)
            writer.write(scripts[batch], lengths[batch], length, len(tokenizer))
        return written

    if conversations:
        (written,) = collectives.parallel_map(answer, [engine])
        answers = [Answer(each.label, "", ends_in_loop(ids)) for each, ids in zip(questions, written, strict=True)]
    else:
        written, expected = collectives.parallel_map(answer, [engine, reference])
        answers = [
            Answer(each.label, tokenizer.decode(ids), ends_in_loop(ids), tokenizer.decode(reference_ids))
            for each, ids, reference_ids in zip(questions, written, expected, strict=True)
        ]
    windows = [prompt + ids for prompt, ids in zip(prompts, written, strict=True)]
    return Answers(answers, score(engine, windows, reference, len(tokenizer), skip=lengths), conversations)
