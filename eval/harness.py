"""Runs lm-eval on any engine. Its own `hf` model does the tokenizing, batching and scoring."""

import copy
import io
from contextlib import redirect_stderr
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from torch import Tensor

from eval.answers import answering
from eval.tasks import TaskRun
from runtime.engines.engine import Engine
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Message, Tokenizer

RESAMPLES = 1000  # for the standard error of a metric that is no mean


def check_greedy(options: dict[str, Any]) -> None:
    if options.get("do_sample") or options.get("num_beams", 1) > 1:
        raise Refusal("This task asks for sampling or beam search, and only greedy answers are implemented.")


class TokenizingLM(HFLM):
    """lm-eval's model, with our tokenizer and no weights."""

    def __init__(self, tokenizer: Tokenizer, context: int, batch_size: int) -> None:
        described = SimpleNamespace(device=torch.device("cpu"), config=SimpleNamespace(model_type="halfbyte"))
        self.ours, backend = tokenizer, copy.deepcopy(tokenizer.backend)  # lm-eval gives it a padding token
        super().__init__(described, backend="causal", tokenizer=backend, max_length=context, batch_size=batch_size)

    def get_model_info(self) -> dict[str, Any]:
        return {}

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        """In our sandbox. Without a generation prompt, the last message is the start of the answer."""
        text = self.ours.render_chat(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        start = chat_history[-1]["content"]
        start = start if start in text else start.strip()
        return text[: text.rindex(start) + len(start)]


class RehearsalLM(TokenizingLM):
    """Refuses each request that could not be run, and gives the others an empty answer."""

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        longest = max((len(continuation) for _, _, continuation in requests), default=0)
        if longest > self.max_length:
            raise Refusal(f"A task has an answer of {longest} tokens, past the context. Raise --max_seq_len.")
        return [(0.0, False)] * len(requests)

    def _model_generate(self, context: Tensor, **options: Any) -> Tensor:
        check_greedy(options)
        return context


class EngineLM(TokenizingLM):
    def __init__(self, engine: Engine, tokenizer: Tokenizer, context: int, batch_size: int) -> None:
        self.engine = engine
        super().__init__(tokenizer, context, batch_size)

    def _model_call(self, inps: Tensor, **_: Any) -> Tensor:
        return self.engine.logits(inps)

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], attention_mask: Tensor, **options: Any
    ) -> Tensor:
        check_greedy(options)
        room = max_length - context.shape[1]
        prompts = [row[mask.bool()].tolist() for row, mask in zip(context, attention_mask, strict=True)]
        answers: list[list[int]] = [[] for _ in prompts]

        def finished(answer: list[int]) -> bool:
            text = self.tokenizer.decode(answer)
            return len(answer) == room or answer[-1] in self.ours.stop_ids or any(end in text for end in stop)

        scripts = [answering(*row, finished) for row in zip(prompts, answers, strict=True)]
        self.engine.write(
            scripts, [len(prompt) for prompt in prompts], min(max_length, self.max_length), len(self.ours)
        )
        padded = [answer + [self.eot_token_id] * (room - len(answer)) for answer in answers]
        return torch.cat([context, torch.tensor(padded)], 1)


def rehearse_tasks(tokenizer: Tokenizer, context: int, tasks: TaskRun) -> None:
    """Make every request with no model, so that a task which cannot run is refused before any work."""
    if tasks.apply_chat_template:
        tokenizer.template()  # which refuses a model that has none
    try:
        with redirect_stderr(io.StringIO()):  # lm-eval's bar would show a task being run
            evaluate(RehearsalLM(tokenizer, context, tasks.batch_size), tasks, resamples=0)
    except (AssertionError, ValueError) as error:  # how lm-eval refuses
        raise Refusal(f"lm-eval cannot run {', '.join(tasks.names)} at a context of {context}: {error}") from error


def run_tasks(engine: Engine, tokenizer: Tokenizer, context: int, tasks: TaskRun) -> dict[str, Any]:
    """lm-eval's own results, with its samples."""
    return evaluate(EngineLM(engine, tokenizer, context, tasks.batch_size), tasks)


def evaluate(model: TokenizingLM, tasks: TaskRun, resamples: int = RESAMPLES) -> dict[str, Any]:
    # lm-eval has no switch for its `git describe`, which prints an error outside a repository.
    without_git = patch("lm_eval.evaluator.get_git_commit_hash", return_value=None)
    loaded_once = patch.object(tasks.manager, "load", return_value=tasks.loaded)
    with torch.random.fork_rng(devices=[]), without_git, loaded_once:
        return simple_evaluate(
            model,
            tasks=tasks.names,
            task_manager=tasks.manager,
            limit=tasks.limit,
            num_fewshot=tasks.num_fewshot,
            apply_chat_template=tasks.apply_chat_template,
            system_instruction=tasks.system_instruction,
            bootstrap_iters=resamples,
        )
