"""The decoder also lowers by ExecuTorch's own slow path, and the two files agree."""

import torch
from executorch.exir._serialize._program import deserialize_pte_binary

import tiny
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import build_program, compile_program
from eval.metrics import divergence
from runtime.checkpoint.save import save_model
from runtime.qnn.sdk import library_folder
from runtime.system.child import Child


def test_the_stock_partitioner_gives_one_partition_that_matches(tmp_path, monkeypatch, request):
    model = tiny.quantized(tiny.write_checkpoint(tmp_path / "float"), context=32)
    save_model(model, tmp_path / "quantized")
    tokens = tiny.random_tokens(16).tolist()
    compile_program(build_program(model, 16), "SM8650", tmp_path / "fast.pte")
    with QnnEngine(tmp_path / "fast.pte") as engine:
        fast = engine.feed(tokens)

    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "x86_64-linux-clang").symlink_to(library_folder())
    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent))
    with Child("QNN", library_folder()) as process:
        pte, slow = process.call("stock_lowering:lower_and_run", str(tmp_path / "quantized"), tokens)
    (plan,) = deserialize_pte_binary(pte).program.execution_plan
    assert [type(step.instr_args).__name__ for step in plan.chains[0].instructions] == ["DelegateCall"]
    assert divergence(fast, torch.tensor(slow)).mean() < 0.005
