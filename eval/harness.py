"""Runs lm-eval on any engine. Its own `hf` model does the tokenizing, batching and scoring."""

import copy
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
from runtime.tokenizer.tokenizer import Tokenizer


class EngineLM(HFLM):
    def __init__(self, engine: Engine, tokenizer: Tokenizer, context: int, batch_size: int) -> None:
        self.engine, self.ours = engine, tokenizer
        described = SimpleNamespace(device=torch.device("cpu"), config=SimpleNamespace(model_type="halfbyte"))
        backend = copy.deepcopy(tokenizer.backend)  # lm-eval gives it a padding token
        super().__init__(described, backend="causal", tokenizer=backend, max_length=context, batch_size=batch_size)

    def _model_call(self, inps: Tensor, **_: Any) -> Tensor:
        return self.engine.logits(inps)

    def _model_generate(
        self, context: Tensor, max_length: int, stop: list[str], attention_mask: Tensor, **options: Any
    ) -> Tensor:
        if options.get("do_sample") or options.get("num_beams", 1) > 1:
            raise Refusal("This task asks for sampling or beam search, and only greedy answers are implemented.")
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

    def get_model_info(self) -> dict[str, Any]:
        return {}


def run_tasks(engine: Engine, tokenizer: Tokenizer, context: int, tasks: TaskRun) -> dict[str, Any]:
    """lm-eval's own results."""
    model = EngineLM(engine, tokenizer, context, tasks.batch_size)
    # lm-eval has no switch for its `git describe`, which prints an error outside a repository.
    without_git = patch("lm_eval.evaluator.get_git_commit_hash", return_value=None)
    with torch.random.fork_rng(devices=[]), without_git:
        return simple_evaluate(
            model,
            tasks=tasks.names,
            task_manager=tasks.manager,
            limit=tasks.limit,
            num_fewshot=tasks.num_fewshot,
            log_samples=False,
        )


def metrics(results: dict[str, Any]) -> dict[str, dict[str, float]]:
    """For each task, its figures under lm-eval's names."""
    return {
        task: {
            name.removesuffix(",none"): value for name, value in row.items() if "," in name and isinstance(value, float)
        }
        for task, row in results["results"].items()
    }
