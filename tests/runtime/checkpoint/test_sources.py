"""Which files a folder or a hub repository gives, and what is said of one that cannot be read."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny
from export import api
from runtime.checkpoint.hub import HubCheckpoint
from runtime.checkpoint.tensors import read_file

TOKENS = tiny.random_tokens(1, 16)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint, tmp_path / "model"))


@pytest.fixture(scope="module")
def weights(checkpoint):
    return load_file(Path(checkpoint, "model.safetensors"))


@pytest.fixture(scope="module")
def tuned(weights):
    """Differs as little as a merged adapter does."""
    return {name: tensor * 1.001 if "1.self_attn.v_proj" in name else tensor for name, tensor in weights.items()}


def write_shards(folder, tensors, indexed=True):
    files = {name: f"model-0000{1 + at % 2}-of-00002.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    if indexed:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def assert_gives(source, expected):
    tensors = HubCheckpoint(str(source)).tensors()
    assert tensors.keys() == expected.keys() and all(torch.equal(tensors[name], expected[name]) for name in expected)


@pytest.mark.parametrize("spare", ["model_old.safetensors", "pytorch_model.bin", "indexed shards", "shards"])
def test_two_whole_models_are_refused(folder, tuned, spare):
    if spare.endswith("shards"):
        write_shards(folder, tuned, indexed="indexed" in spare)
    else:
        (torch.save if spare.endswith(".bin") else save_file)(tuned, folder / spare)
    with pytest.raises(api.Refusal, match=r"two different models: model\.safetensors, and"):
        api.load(folder, 32)


def test_copies_parts_and_leftovers_do_not_change_the_model(folder, weights, tuned):
    write_shards(folder, tuned)
    (folder / "model-00002-of-00002.safetensors").unlink()
    torch.save({name: tensor.bfloat16() for name, tensor in weights.items()}, folder / "pytorch_model.bin")
    save_file({name: tensor.half() for name, tensor in weights.items()}, folder / "model.fp16.safetensors")
    save_file({name.removeprefix("model."): t for name, t in weights.items()}, folder / "consolidated.safetensors")
    save_file({"model.norm.weight": torch.zeros(64)}, folder / "model_norm.safetensors")
    (folder / "model_unpulled.safetensors").write_text(POINTER)
    assert_gives(folder, weights)
    torch.testing.assert_close(
        api.load(folder, 32).decoder(TOKENS), tiny.transformers_logits(folder, TOKENS), atol=1e-4, rtol=0
    )


def test_the_file_that_config_json_names_is_read(folder, weights):
    (folder / "model.safetensors").rename(folder / "final.safetensors")
    with pytest.raises(api.Refusal, match=r"Rename final\.safetensors"):
        api.load(folder, 32)
    set_config(folder, transformers_weights="final.safetensors")
    assert_gives(folder, weights)


def set_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("index", "named"),
    [
        ("{}", "weight_map"),
        ('{"weight_map": []}', "weight_map"),
        ('{"weight_map": {"a": 1}}', "weight_map"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "lacks gone.safetensors"),
        ('{"weight_map": ', "not valid JSON"),
    ],
)
def test_a_malformed_index_is_named(folder, index, named):
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / INDEX).write_text(index)
    with pytest.raises(api.Refusal, match=named):
        HubCheckpoint(str(folder)).tensors()


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_git_lfs_pointer_is_called_one(folder, name):
    (folder / name).write_text(POINTER)
    with pytest.raises(api.Refusal, match=f"{name} is a Git LFS pointer"):
        api.load(folder, 32)


def test_gguf_is_called_gguf_however_it_is_given(checkpoint, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\x03" + bytes(19))
    for source in (tmp_path / "m.gguf", tmp_path, api.MetaFiles(str(tmp_path / "m.gguf"), checkpoint)):
        with pytest.raises(api.Refusal, match="GGUF format"):
            api.load(source)


def test_a_hugging_face_checkpoint_given_to_c_is_sent_to_model(checkpoint):
    for given in (checkpoint, f"{checkpoint}/model.safetensors"):
        with pytest.raises(api.Refusal, match="--model"):
            api.load(api.MetaFiles(given, f"{checkpoint}/tokenizer.json"))


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": ["gptq"]}, "supported"),
        ({"load_in_4bit": True}, "no quant_method"),
        ("gptq", "as an object"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "act_bits": "8"}, "act_bits"),
        ({"quant_method": "auto-round", "packing_format": ["x"]}, "GPTQ format"),
        ({"quant_method": "compressed-tensors", "config_groups": None}, "config_groups"),
        ({"quant_method": "compressed-tensors", "config_groups": {"g": {"targets": ["re:("]}}}, "regular expression"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": 3}}, "transform_config"),
    ],
)
def test_a_quantization_that_cannot_be_read_is_refused_without_the_weights(folder, quantization, named):
    set_config(folder, quantization_config=quantization)
    (folder / "model.safetensors").unlink()
    with pytest.raises(api.Refusal, match=named):
        api.load(folder, 32)


def test_torchao_tensors_are_known_without_a_config(folder):
    from torchao.quantization import IntxWeightOnlyConfig, quantize_

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    quantize_(model, IntxWeightOnlyConfig())
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(api.Refusal, match="quantized by torchao"):
        api.load(folder, 32)
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()  # as in a process that has not imported torchao
    try:
        with pytest.raises(api.Refusal, match="quantized by torchao"):
            read_file(folder / "pytorch_model.bin")
    finally:
        torch.serialization.add_safe_globals(allowed)


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `commits`, which are folders, as the repository a/b."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].split("/")
        revision = next((part for part in parts if part in hub.commits), hub.main)
        folder, headers = hub.commits[revision], {"X-Repo-Commit": revision}
        if "tree" in parts:
            files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in folder.iterdir()]
            body = json.dumps(files).encode()
        elif "resolve" in parts:
            body = (folder / parts[-1]).read_bytes()
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            hub.asked.add(parts[-1])
        else:
            body = json.dumps({"id": "a/b", "sha": revision}).encode()
        self.send_response(200)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET" and parts[-1] != hub.drops:
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.main, server.commits, server.asked, server.drops = "1" * 40, {"1" * 40: folder}, set(), None
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    # The library read HF_ENDPOINT and its other variables when it was imported.
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def test_the_hub_gives_only_the_chosen_files_of_one_commit_and_then_works_offline(
    hub, folder, weights, tuned, tmp_path, monkeypatch
):
    newer = Path(shutil.copytree(folder, tmp_path / "newer"))
    save_file(tuned, newer / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    write_shards(folder, weights)
    opened = HubCheckpoint("a/b")
    hub.main, hub.commits["2" * 40] = "2" * 40, newer
    name = "model.layers.1.self_attn.v_proj.weight"
    assert torch.equal(opened.tensors()[name], weights[name]) and opened.commit == "1" * 40
    fetched = {name for name in hub.asked if name.endswith((".safetensors", ".bin"))}
    assert fetched == {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_gives(f"a/b@{opened.commit}", weights)
    shutil.rmtree(tmp_path / "cache" / "models--a--b" / "trees")  # older clients keep no list of files
    assert_gives(f"a/b@{opened.commit}", weights)


def test_a_download_that_keeps_dropping_is_refused_and_can_be_run_again(hub, weights, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
    hub.drops = "model.safetensors"
    with pytest.raises(api.Refusal, match="download from Hugging Face failed"):
        api.load("a/b", 32)
    hub.drops = None
    assert_gives("a/b", weights)
