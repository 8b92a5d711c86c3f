import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import tiny_models
from stand_in_hub import git_hash, is_lfs

SNAPSHOT = "models/hf/tiny.snapshot.json"
TOKEN = "hf_NeverToBeWrittenDown"


@pytest.fixture
def served(work, hub, tiny):
    hub.push("lab/tiny", tiny)
    work.use(hub)
    work.configure(models={"tiny": {"source": "lab/tiny"}})
    return work


def weights(work):
    return (work / work.json(SNAPSHOT)["folder"] / "model.safetensors").read_bytes()


def changed_copy(tiny, tmp_path, **config):
    folder = shutil.copytree(tiny, tmp_path / "changed")
    tiny_models.edit_json(folder / "config.json", **config)
    return folder


def test_only_the_needed_files_are_fetched_in_one_format(served, hub, tiny, tmp_path):
    folder = changed_copy(tiny, tmp_path)
    for name in ("pytorch_model.bin", "training_args.bin", "model.onnx", "modeling_tiny.py", "tiny-q4_0.gguf"):
        (folder / name).write_text("unwanted")
    hub.push("lab/tiny", folder)
    served.make(SNAPSHOT)
    assert sorted(hub.downloads()) == sorted(path.name for path in tiny.iterdir())


def test_files_in_the_users_hub_cache_are_not_fetched_again(served, hub, tiny):
    served.make("-c", "import huggingface_hub as h; h.snapshot_download('lab/tiny')", program=[sys.executable])
    hub.requests.clear()
    served.make(SNAPSHOT)
    assert hub.downloads() == []
    assert weights(served) == (tiny / "model.safetensors").read_bytes()


def test_a_gated_model_says_what_to_do_and_its_token_is_never_written(served, hub):
    hub.repositories["lab/tiny"].token = TOKEN
    served.env["HF_TOKEN"] = TOKEN + "wrong"
    output = served.refuse(SNAPSHOT)
    assert "is gated" in output and "HF_TOKEN" in output
    assert "*" * 64 in (served / "models/hf/tiny.revision.json").read_text()
    served.env["HF_TOKEN"], hub.damage["model.safetensors"] = TOKEN, 1
    assert TOKEN not in output + served.make(SNAPSHOT)
    assert hub.downloads().count("model.safetensors") == 2  # so the real hash was asked for
    assert not [path for path in served.path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("entry", "message"), [({"source": "lab/tinny"}, "no such model"), ({"revision": "v2"}, "no such revision")]
)
def test_what_the_hub_lacks_is_named(served, entry, message):
    served.configure_model(**entry)
    assert message in served.refuse(SNAPSHOT)


def test_a_rate_limit_is_explained_and_the_same_command_then_works(served, hub):
    hub.rate_limited = 1000
    assert "rate-limiting" in served.refuse(SNAPSHOT)
    hub.rate_limited = 0
    served.make(SNAPSHOT)


def test_a_dropped_connection_resumes_where_it_broke(served, hub, tmp_path):
    large = tiny_models.llama(tmp_path / "large", layers=14)  # the client writes 10 MB at a time
    hub.push("lab/tiny", large)
    hub.drops["model.safetensors"] = 1
    served.make(SNAPSHOT)
    assert weights(served) == (large / "model.safetensors").read_bytes()
    ranges = [span for method, path, span in hub.requests if method == "GET" and path.endswith(".safetensors")]
    assert len(ranges) == 2 and ranges[1] not in (None, "bytes=0-")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_download_that_fails_its_hash_is_fetched_again(served, hub, tiny, name):
    hub.damage[name] = 1
    served.make(SNAPSHOT)
    assert (served / served.json(SNAPSHOT)["folder"] / name).read_bytes() == (tiny / name).read_bytes()


def test_a_download_that_stays_damaged_is_refused(served, hub):
    hub.damage["model.safetensors"] = 1000
    assert "model.safetensors of lab/tiny does not match the Hub's hash" in served.refuse(SNAPSHOT)
    assert not list(served.path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["NovelForCausalLM"]}, "NovelForCausalLM"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
    ],
)
def test_a_hopeless_model_is_refused_before_its_weights_are_fetched(served, hub, tiny, tmp_path, config, message):
    hub.push("lab/tiny", changed_copy(tiny, tmp_path, **config))
    assert message in served.refuse()
    assert "model.safetensors" not in hub.downloads()


def pointer(data):
    oid = hashlib.sha256(data).hexdigest()
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(data)}\n".encode()


@pytest.mark.parametrize(
    "oid",
    [
        lambda name, data: git_hash(pointer(data) if is_lfs(name) else data),
        lambda name, data: git_hash(data, "sha256"),
        lambda name, data: hashlib.sha256(data).hexdigest(),
    ],
    ids=["of a pointer", "of a SHA-256 repository", "of a mirror"],
)
def test_a_listing_with_no_lfs_entries_still_verifies_each_file(served, hub, tiny, oid):
    hub.oid, hub.damage["model.safetensors"] = oid, 1
    served.make(SNAPSHOT)
    assert weights(served) == (tiny / "model.safetensors").read_bytes()


def test_offline_a_model_and_an_adapter_come_from_a_cache_on_another_disk(served, hub, tiny, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    tiny_models.write_json(adapter / "adapter_config.json", {"peft_type": "LORA"})
    (adapter / "adapter_model.safetensors").write_text("Only a conversion reads it.")
    hub.push("lab/adapter", adapter)
    served.configure_model(adapter="lab/adapter")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as cache:
        served.env["HF_HOME"] = cache
        fetch = "import huggingface_hub as h; h.snapshot_download('lab/tiny'); h.snapshot_download('lab/adapter')"
        served.make("-c", fetch, program=[sys.executable])
        served.env["HF_HUB_OFFLINE"] = "1"
        hub.requests.clear()
        served.make(SNAPSHOT, "models/hf/tiny.adapter-snapshot.json")
        served.configure_model(source="lab/other")
        assert "HF_HUB_OFFLINE is set, and your Hub cache does not hold" in served.refuse(SNAPSHOT)
    assert weights(served) == (tiny / "model.safetensors").read_bytes() and not hub.requests


def test_an_alias_bomb_in_a_card_is_refused_before_the_weights_are_fetched(served, hub, tiny, tmp_path):
    folder = changed_copy(tiny, tmp_path)
    (folder / "README.md").write_text(f"---\n{tiny_models.ALIAS_BOMB}---\n")
    hub.push("lab/tiny", folder)
    assert "more than 100,000 values" in served.refuse(SNAPSHOT)
    assert "model.safetensors" not in hub.downloads()


def test_a_timeout_of_years_is_no_limit(served):
    served.env["HF_HUB_ETAG_TIMEOUT"] = str(10**9)
    served.make("models/hf/tiny.snapshot.json")
    assert "model.safetensors" in served.json("models/hf/tiny.snapshot.json")["sha256"]
