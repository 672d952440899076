from export.tokens import native_mismatch
from runtime.tokenizer import load_tokenizer


def test_a_tokenizer_that_the_phone_cannot_load_is_reported(bundle, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    assert "cannot load" in native_mismatch(tmp_path, load_tokenizer(bundle[0]))
