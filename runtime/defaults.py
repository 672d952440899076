"""Defaults that several commands share. This imports nothing, so that `--help` is quick."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
TASK_BATCH = 4
