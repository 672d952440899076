"""ExecuTorch's own runners. Runs inside a child process."""

import torch
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
from executorch.runtime import Runtime


def generate(program, tokenizer, prompt, count):
    Runtime.get()
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401

    pieces, runner = [], TextLLMRunner(str(program), str(tokenizer))
    runner.generate(prompt, GenerationConfig(echo=False, max_new_tokens=count, temperature=0), pieces.append)
    return "".join(pieces)


def execute(path, inputs):
    program = Runtime.get().load_program(path)
    return program.load_method("forward").execute([torch.from_numpy(array) for array in inputs])[0].numpy()
