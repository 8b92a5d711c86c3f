"""A model that transformers has no class for: refused, built unproved, or proved with its own code."""

import shutil

import families
import stages
import tiny_models

CODE = """
import transformers

open({marker!r}, "w").close()


class Config(transformers.LlamaConfig):
    model_type = "novel"


class Model(transformers.LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        config.hidden_act = {activation!r}
        super().__init__(config)
"""


def novel(folder, activation="silu", prefix=""):
    source = families.save(folder / "source")
    (source / "novel.py").write_text(CODE.format(marker=str(folder / "ran"), activation=activation))
    classes = {"AutoConfig": f"{prefix}novel.Config", "AutoModelForCausalLM": f"{prefix}novel.Model"}
    tiny_models.edit_json(source / "config.json", model_type="novel", auto_map=classes)
    return source


def test_its_own_code_is_the_reference_and_changes_no_byte(tmp_path):
    source = novel(tmp_path)
    unproved = stages.Built(source).convert(accept=["logits"]).manifest
    assert not (tmp_path / "ran").exists()
    proved = stages.build(source, trust_remote_code=True).manifest
    assert proved["checks"]["positions"]["result"] == "passed" and proved["sha256"] == unproved["sha256"]
    assert not (source / "__pycache__").exists()


def test_code_that_computes_something_else_than_llama_cpp_fails_the_check(tmp_path):
    assert "logits differ" in stages.refusal(novel(tmp_path, activation="relu"), trust_remote_code=True)


def test_code_from_another_repository_is_not_pinned_and_does_not_run(tmp_path):
    message = stages.refusal(novel(tmp_path, prefix="other/place--"), trust_remote_code=True)
    assert "another repository, other/place" in message and not (tmp_path / "ran").exists()


def test_from_the_hub_it_needs_a_commit_and_no_manifest_can_ask_for_it(tmp_path, work, hub):
    commit = hub.push("lab/novel", novel(tmp_path))
    work.use(hub)
    work.configure(models={"novel": {"source": "lab/novel"}})
    assert "accept: [logits]" in work.refuse("models/gguf/novel.gguf")
    assert not {"model.safetensors", "novel.py"} & {*hub.downloads()}

    work.configure_model("novel", trust_remote_code=True)
    assert "a whole commit" in work.refuse("models/gguf/novel.gguf")
    work.configure_model("novel", revision=commit)
    work.make("models/gguf/novel.gguf")
    assert work.json("models/gguf/novel.json")["checks"]["logits"]["result"] == "passed"

    (tmp_path / "ran").unlink()
    manifest = shutil.copy(work / "models/gguf/novel.json", tmp_path)
    shutil.rmtree(work / "models")
    assert "has the same bytes" in work.make("rebuild", manifest) and not (tmp_path / "ran").exists()
