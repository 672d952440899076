import pytest

from backends.gguf.installation import MISSING, find_llama_cpp


@pytest.fixture
def llama_cpp():
    if find_llama_cpp() is None:
        pytest.skip(MISSING)
