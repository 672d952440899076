import gc
import logging
import os

import pytest
import torch
from hypothesis import settings

import tiny
import warm_children
from export.pipeline import export
from export.recipe.options import Recipe

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Tiny models gain nothing from threads, and threads that spin are very slow on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# After a trace, PyTorch's CUDA build counts a GPU that is not there. A first backward pass would then start a thread
# for it, and no forked child could take gradients.
torch.ones(1, requires_grad=True).backward()


def pytest_collection_finish():
    """Each export collects garbage, which would walk all that the libraries' imports made."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # else native modules report their objects as leaked


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Exports note there where their sources are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_qnn_children():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runtime.system.child.subprocess", warm_children.Subprocess())
        yield


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
    logging.disable(logging.NOTSET)  # commands silence logging


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Has biases, and more rows than its tokenizer has tokens."""
    folder = tmp_path_factory.mktemp("tiny")
    return str(tiny.write_checkpoint(folder, attention_bias=True, mlp_bias=True, vocab_size=tiny.TOKENS + 28))


@pytest.fixture(scope="session")
def bundle(checkpoint, tmp_path_factory):
    """The main job on the tiny model: its folder and its manifest."""
    folder = tmp_path_factory.mktemp("bundle") / "out"
    return export(Recipe(model=checkpoint, output_dir=folder, max_seq_len=160, prefill_len=64, limit=4, max_kl=1))


@pytest.fixture(scope="session")
def echo_bundle(tmp_path_factory):
    """The folder of a QNN bundle whose greedy tokens win by clear margins."""
    return tiny.write_echo_bundle(tmp_path_factory.mktemp("echo"), prefill_len=64)


@pytest.fixture
def command(capsys):
    """Runs a command's `main` in this process, and returns its status, stdout and stderr."""

    def run(module, *arguments):
        capsys.readouterr()
        status = module.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
