"""The cache inside the model, on the real emulator."""

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from hypothesis import given
from hypothesis import strategies as st

import tiny
from backends.ir.builder import Builder
from backends.ir.graph import Tensor
from backends.qnn.build import finish
from backends.qnn.constants import per_tensor
from backends.qnn.host.engine import QnnEngine
from backends.qnn.host.process import QnnProcess
from backends.qnn.lower import Compiler, build_program, compile_program
from backends.qnn.methods import Methods
from backends.qnn.visitors import VISITORS
from eval.metrics import divergence
from export.pipeline import export
from export.recipe.options import Recipe
from runtime.checkpoint.load import load_model
from runtime.decoding.loop import generate
from runtime.engines.pytorch.eager import EagerEngine
from runtime.quantized.taps import Encoding
from runtime.system.errors import Refusal


@pytest.fixture(scope="module")
def inplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inplace")
    tiny.write_checkpoint(folder / "float", printable=True)
    options = {"max_seq_len": 64, "effort": "quick", "calibration_samples": 16, "limit": 2, "max_kl": 1}
    return export(Recipe(model=str(folder / "float"), output_dir=folder / "out", kv_cache="inplace", **options))


@pytest.fixture(scope="module")
def compiler():
    with Compiler() as process:
        yield process


@pytest.fixture(scope="module")
def child(request):
    """Apart from the compiler: the stock runner crashes in a process that has loaded that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(request.path.parents[1]))
        with QnnProcess() as process:
            yield process


def test_it_is_one_delegate_call_that_scatters(inplace):
    program = deserialize_pte_binary((inplace[0] / "model.pte").read_bytes()).program
    (plan,) = (plan for plan in program.execution_plan if plan.name == "forward")
    assert [type(step.instr_args).__name__ for step in plan.chains[0].instructions] == ["DelegateCall"]
    ports = [plan.values[index].val for index in plan.inputs + plan.outputs]
    assert [(port.scalar_type.name, port.sizes) for port in ports] == [
        ("LONG", [1, 1]),
        ("LONG", [1]),
        ("FLOAT", [1, 1, tiny.TOKENS]),
    ]
    built = build_program(load_model(str(inplace[0] / "quantized")), 1)
    assert built.fingerprint == inplace[1]["target"]["ops_sha256"]
    assert sum(op.kind == "ScatterElements" for op in built.graphs["forward"].ops) == 4


def test_it_matches_eager_over_a_prompt_and_32_decoded_tokens(inplace):
    eager, tokens = EagerEngine(load_model(str(inplace[0] / "quantized")).decoder), tiny.random_tokens(32).tolist()
    with QnnEngine(inplace[0] / "emulator.pte") as engine:
        engine.feed(tiny.random_tokens(64, seed=1).tolist())  # leaves another text in every slot
        engine.rewind()
        rows = [engine.feed(tokens)]
        for _ in range(32):
            tokens.append(int(rows[-1][-1].argmax()))
            rows.append(engine.feed(tokens[-1:]))
    assert divergence(eager.feed(tokens), torch.cat(rows)).mean() < 0.002


def test_the_stock_text_runner_generates_from_it(inplace, child):
    folder, tokenizer = inplace[0], load_model(str(inplace[0] / "quantized")).tokenizer
    theirs = child.call("stock_runner:generate", folder / "model.pte", folder / "tokenizer.json", "Once upon", 12)
    with QnnEngine(folder / "emulator.pte") as engine:
        ours = list(generate(engine, tokenizer, tokenizer.encode("Once upon"), 12))
    assert len(ours) == 12 and theirs == tokenizer.decode(ours)


def test_a_window_and_a_wide_cache_match_eager(tmp_path):
    model = tiny.quantized(tiny.write_checkpoint(tmp_path, "gemma3_text", **tiny.WINDOWED), 32, kv_bits=16)
    compile_program(build_program(model, 1), "SM8650", tmp_path / "test.pte")
    tokens = tiny.random_tokens(32).tolist()
    with QnnEngine(tmp_path / "test.pte") as engine:
        assert divergence(EagerEngine(model.decoder).feed(tokens), engine.feed(tokens)).mean() < 0.002


def lowered(function, inputs, root=None):
    builder = Builder(VISITORS, {})
    return finish(builder.graph, inputs, builder.add(root or torch.nn.Module(), "", function, inputs))


@given(st.data())
def test_the_visitor_is_torch_index_put(compiler, child, tmp_path_factory, data):
    shape = data.draw(
        st.lists(st.integers(1, 40), min_size=2, max_size=4).filter(lambda s: torch.Size(s).numel() < 9e4)
    )
    axis, bits = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.sampled_from([8, 16]))
    places = data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, unique=True))
    kind, constant = data.draw(st.sampled_from(["int32", "int64"])), data.draw(st.booleans())
    sizes = [len(places) if at == axis else size for at, size in enumerate(shape)]
    if data.draw(st.booleans()):  # broadcast
        sizes = [data.draw(st.sampled_from([size, 1])) for size in sizes][data.draw(st.integers(0, 1)) :]
    generator = torch.Generator().manual_seed(len(places))
    x, values = (torch.randint(2**bits, size, generator=generator) for size in (shape, sizes))
    positions, root = torch.tensor(places, dtype=getattr(torch, kind)), torch.nn.Module()
    root.register_buffer("positions", positions - shape[axis])  # the same places, counted from the end

    def put(root, x, values, positions=None):
        return torch.ops.aten.index_put(x, [*[None] * axis, root.positions if positions is None else positions], values)

    grid = per_tensor(Encoding(0.01, 2 ** (bits - 1), bits))
    ports = [Tensor("x", tuple(shape), grid), Tensor("values", tuple(sizes), grid)]
    ports += [] if constant else [Tensor("positions", (len(places),), plain=kind)]
    graph, path = lowered(put, ports, root), tmp_path_factory.mktemp("put") / "put.pte"
    assert sum(op.kind == "ScatterElements" for op in graph.ops) == 1
    compiler.compile(Methods({"forward": graph}, {}, [range(1)]), "SM8650", path)
    inputs = [tensor.numpy().astype(port.dtype) for tensor, port in zip((x, values, positions), ports, strict=False)]
    assert child.call("stock_runner:execute", path, inputs).tolist() == put(root, x, values).tolist()


@pytest.mark.parametrize(
    ("index", "put", "cause"),
    [
        ((2,), lambda x, at, v: x.index_put([at], v, True), "cannot add"),
        ((4,), lambda x, at, v: x.index_put([at, at], v), "index two"),
        ((2, 2), lambda x, at, v: x.index_put([at], v), "flat list"),
    ],
)
def test_what_the_visitor_cannot_express_is_refused(index, put, cause):
    grid = per_tensor(Encoding(0.01, 128, 8))
    ports = [Tensor("x", (4, 4), grid), Tensor("at", index, plain="int64"), Tensor("values", (4,), grid)]
    with pytest.raises(Refusal, match=cause):
        lowered(lambda _, *inputs: put(*inputs), ports)
