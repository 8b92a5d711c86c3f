"""Untidy sources are built, and those that do not settle what is right are refused by name."""

import os
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import families
import stages
from families import editing, editing_weights
from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama.gguf_file import GgufFile
from tiny_models import edit_json, write_json

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def tidy(tmp_path_factory):
    return stages.build(families.save(tmp_path_factory.mktemp("tidy") / "source", stored=torch.bfloat16))


@pytest.fixture
def source(tidy, tmp_path):
    return shutil.copytree(tidy.source, tmp_path / "source")


def assert_builds_like(tidy, source):
    built = stages.build(source)
    assert files.sha256(built.gguf) == files.sha256(tidy.gguf)
    return built


def as_pickle(source, wrap=lambda weights: weights, **options):
    torch.save(wrap(load_file(source / "model.safetensors")), source / "pytorch_model.bin", **options)
    (source / "model.safetensors").unlink()
    return source / "pytorch_model.bin"


def as_shards(source):
    weights = list(load_file(source / "model.safetensors").items())
    shards = {f"model-0000{n + 1}-of-00002.safetensors": dict(weights[n::2]) for n in range(2)}
    for name, part in shards.items():
        save_file(part, source / name)
    index = {tensor: name for name, part in shards.items() for tensor in part}
    write_json(source / "model.safetensors.index.json", {"weight_map": index})
    (source / "model.safetensors").unlink()
    return [source / name for name in shards]


@pytest.mark.parametrize(("stored", "kind"), [(torch.bfloat16, "bf16"), (torch.float16, "f16"), (torch.float32, "f32")])
def test_the_unquantized_file_keeps_every_bit(stored, kind, tmp_path, build):
    source = families.save(tmp_path / "source", stored=stored)
    edit_json(source / "config.json", dtype="float16")  # finetunes often lie here
    built = stages.build(source)
    file, weights = GgufFile(built.gguf, build), load_file(source / "model.safetensors")
    assert built.manifest["type"] == kind
    assert file.data("blk.1.ffn_up.weight").tobytes() == weights[UP].view(torch.uint8).numpy().tobytes()
    permuted = weights["model.layers.0.self_attn.q_proj.weight"].view(torch.uint8).numpy()
    assert sorted(map(bytes, file.data("blk.0.attn_q.weight"))) == sorted(map(bytes, permuted))


def test_a_wider_tensor_among_narrow_ones_keeps_its_type(source, build):
    with editing_weights(source) as weights:
        weights[UP] = weights[UP].float() * 1.001
    file = GgufFile(stages.build(source).gguf, build)
    assert file.data("blk.1.ffn_up.weight").tobytes() == weights[UP].numpy().tobytes()
    assert file.tensors["blk.0.ffn_up.weight"].type.lower() == "bf16"


@pytest.mark.parametrize(
    "wrong",
    [{"vocab_size": 32000}, {"vocab_size": 500}, {"intermediate_size": 128}, {"num_key_value_heads": 4}],
    ids=str,
)
def test_the_weights_correct_a_config_that_only_one_value_could_fit(wrong, tidy, source):
    edit_json(source / "config.json", **wrong)
    (correction,) = assert_builds_like(tidy, source).checks["tensors"]["corrections"]
    assert next(iter(wrong)) in correction


@pytest.mark.parametrize("odd", [{"architectures": None}, {"pad_token_id": -1}, {"eos_token_id": 50256}], ids=str)
def test_a_harmless_oddity_in_the_config_changes_nothing(odd, tidy, source):
    edit_json(source / "config.json", **odd)
    assert_builds_like(tidy, source)


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"num_hidden_layers": 1}, "num_hidden_layers 1"),
        ({"hidden_size": 128}, "lm_head.weight is [600, 64]"),
        ({"num_attention_heads": 8}, "self_attn"),
        ({"attention_bias": True}, "k_proj.bias"),
        ({"hidden_act": "relu"}, "hidden_act"),
    ],
    ids=str,
)
def test_a_config_that_the_weights_or_llama_cpp_cannot_follow_is_refused(wrong, named, source):
    edit_json(source / "config.json", **wrong)
    assert named in stages.refusal(source)


@pytest.mark.parametrize("name", [UP, "lm_head.weight", "model.norm.weight"])
def test_a_missing_tensor_is_refused_by_name(name, source):
    with editing_weights(source) as weights:
        del weights[name]
    assert name in stages.refusal(source)


@pytest.mark.parametrize(
    ("name", "value"), [(UP, "nan"), ("model.layers.0.self_attn.k_proj.weight", "inf"), ("model.norm.weight", "nan")]
)
def test_one_weight_that_is_not_finite_is_refused_by_name(name, value, source):
    with editing_weights(source) as weights:
        weights[name].view(-1)[37] = float(value)
    assert name in stages.refusal(source)


def test_a_trained_head_wins_over_a_config_that_says_tied(tidy, source):
    edit_json(source / "config.json", tie_word_embeddings=True)
    assert_builds_like(tidy, source)


@pytest.mark.parametrize("kept", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_of_a_tied_pair_is_enough(kept, source, build):
    edit_json(source / "config.json", tie_word_embeddings=True)
    with editing_weights(source) as weights:
        del weights["model.embed_tokens.weight" if kept == "lm_head.weight" else "lm_head.weight"]
    written = GgufFile(stages.build(source).gguf, build).data("token_embd.weight")
    assert written.tobytes() == weights[kept].view(torch.uint8).numpy().tobytes()


def test_a_tied_model_saved_without_its_head_is_built(tmp_path):
    stages.build(families.save(tmp_path / "source", "LlamaModel", tie_word_embeddings=True))


def tensor_values(built, library):
    file = GgufFile(built.gguf, library)
    return {name: file.data(name).tobytes() for name in file.tensors}


@pytest.mark.parametrize(
    "rename", ["_orig_mod.{}".format, "module.{}".format, lambda name: name.removeprefix("model.")]
)
def test_names_that_a_wrapper_changed_are_put_right(rename, tidy, source, build):
    weights = load_file(source / "model.safetensors")
    save_file({rename(name): tensor.clone() for name, tensor in weights.items()}, source / "renamed.safetensors")
    (source / "model.safetensors").unlink()
    assert tensor_values(stages.build(source), build) == tensor_values(tidy, build)


def test_buffers_and_other_tasks_heads_are_left_out(tidy, source):
    with editing_weights(source) as weights:
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        weights["model.layers.0.self_attn.masked_bias"] = torch.tensor(-torch.inf)
        weights["model.layers.1.steps_seen"] = torch.tensor([7])
        weights["v_head.summary.weight"], weights["score.weight"] = torch.ones(1, 64), torch.ones(2, 64)
    assert "score.weight" in assert_builds_like(tidy, source).checks["tensors"]["left_out"]


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_norm.weight", "model.layers.0.mlp.up_proj.weight_scale"])
def test_a_stray_parameter_inside_a_layer_is_refused_by_name(name, source):
    with editing_weights(source) as weights:
        weights[name] = torch.full((16,), 2.0)
    assert name in stages.refusal(source)


def test_the_format_before_pytorch_1_6_gets_its_own_remedy(source):
    as_pickle(source, _use_new_zipfile_serialization=False)
    assert "PyTorch 1.5" in stages.refusal(source)


def test_leftover_files_change_nothing(tidy, source):
    for name in ("pytorch_model.bin", "optimizer.pt", "training_args.bin", "consolidated.safetensors", "old.gguf"):
        (source / name).write_bytes(b"not what its name says")
    (source / "model-00001-of-00003.safetensors").write_bytes(b"")
    (source / "pytorch_model.bin.index.json").write_text("{")
    (source / "tokenizer.model").write_text(POINTER)
    (source / "README.md").write_bytes(b"---\n: [\xff\n---\n")
    shutil.copytree(tidy.source, source / "checkpoint-500")
    assert_builds_like(tidy, source)


@pytest.mark.parametrize(
    "store",
    [
        as_pickle,
        partial(as_pickle, wrap=lambda weights: {"state_dict": weights, "epoch": 3}),
        as_shards,
    ],
)
def test_the_format_of_the_weights_changes_no_value(store, tidy, source, build):
    store(source)
    assert tensor_values(stages.build(source), build) == tensor_values(tidy, build)


def test_a_missing_shard_is_refused_by_name(source):
    shard = as_shards(source)[1]
    shard.unlink()
    assert shard.name in stages.refusal(source)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("damage", ["cut short", "empty", "a web page"])
def test_a_damaged_file_is_refused_by_name(name, damage, source):
    file = as_pickle(source) if name.endswith(".bin") else source / name
    file.write_bytes({"cut short": file.read_bytes()[:-99], "empty": b"", "a web page": b"<html>502</html>"}[damage])
    assert name in stages.refusal(source)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_git_lfs_pointer_is_refused_with_the_way_to_fetch_it(name, source):
    (source / name).write_text(POINTER)
    assert re.search(rf"{name} is a Git LFS pointer.*\n.*git lfs pull", stages.refusal(source))


def test_an_adapter_alone_is_refused_with_its_base_model(tmp_path):
    (source := tmp_path / "source").mkdir()
    write_json(source / "adapter_config.json", {"base_model_name_or_path": "some/base", "peft_type": "LORA"})
    save_file({"base_model.model.a.lora_A.weight": torch.ones(2, 2)}, source / "adapter_model.safetensors")
    assert "`source: some/base` and `adapter:" in stages.refusal(source)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"architectures": ["LlamaForTeleportation"]}, "LlamaForTeleportation"),
        ({"architectures": None, "model_type": "teleporter"}, "teleporter"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"architectures": ["BertForSequenceClassification"]}, "is a classifier"),
    ],
    ids=str,
)
def test_a_hopeless_source_is_refused_before_its_weights_are_read(setting, named, source):
    edit_json(source / "config.json", **setting)
    (source / "model.safetensors").write_text(POINTER)
    assert named in stages.refusal(source)


@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_are_refused_even_if_the_config_is_silent(kind, source):
    with editing_weights(source) as weights:
        weights[UP] = weights[UP].to(kind)
    assert f"already quantized: {UP}" in stages.refusal(source)


def test_without_a_class_in_transformers_the_file_is_built_only_if_that_is_accepted(source):
    edit_json(source / "config.json", model_type="my_llama")
    assert "could not be proved right" in stages.refusal(source)
    logits = stages.Built(source).convert(accept=["logits"]).checks["logits"]
    assert logits["result"] == "not run" and "my_llama" in logits["reason"]
    for name in (UP, "lm_head.weight"):  # llama.cpp itself notices the first, and would tie the second
        with editing_weights(copy := shutil.copytree(source, source.with_name(name))) as weights:
            del weights[name]
        assert re.search(r"ffn_up|lm_head", stages.refusal(copy, accept=["logits"]))


def sentence_model(folder, name, pooling, **settings):
    families.save(folder, name, **settings)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    write_json(
        folder / "modules.json", [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    )
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True for mode in pooling})
    return folder


def test_a_decoder_that_embeds_keeps_its_pooling(tmp_path):
    source = sentence_model(tmp_path / "source", "LlamaModel", ["lasttoken"])
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(source)(torch.tensor([[5, 6, 7]])).last_hidden_state[0, -1]
    with stages.build(source).loaded() as model:
        np.testing.assert_allclose(model.embedding([5, 6, 7]), expected, atol=0.02)


def test_pooling_that_llama_cpp_lacks_is_refused(tmp_path):
    source = sentence_model(tmp_path / "source", "LlamaModel", ["mean_tokens", "max_tokens"])
    assert "max_tokens" in stages.refusal(source)


class TestNoCodeRuns:
    """Each payload would create a marker file. Where a library runs it when allowed to, the test shows that too."""

    @pytest.fixture
    def marker(self, source):
        marker = source.with_name("marker")
        payload = f"open({str(marker)!r}, 'w').close()\nclass Thing: pass\n"
        for name in ("payload", "tokenization_payload", "sitecustomize", "gguf", "conversion"):
            (source / f"{name}.py").write_text(payload)
        yield marker
        assert not marker.exists()

    @pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "DreamModel"])  # the second's converter trusts code
    def test_through_auto_map(self, architecture, source, marker, monkeypatch):
        classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "payload.Thing")
        edit_json(source / "config.json", auto_map=classes, architectures=[architecture], model_type="payload")
        edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["payload.Thing", "payload.Thing"]})
        assert stages.Built(source).convert(accept=["logits"]).checks["token_ids"]["result"] == "passed"
        assert not marker.exists()

        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(source.with_name("modules")))
        with pytest.raises(AssertionError, match="Thing"):
            stages.forked(lambda: transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=True))
        marker.unlink()

    @pytest.mark.parametrize("name", ["payload.Thing", "Thing", "./payload.Thing"])
    def test_through_tokenizer_class(self, name, source, marker):
        edit_json(source / "tokenizer_config.json", tokenizer_class=name)
        edit_json(source / "config.json", tokenizer_class=name)
        stages.build(source)

    def test_through_a_tokenizer_that_is_only_code(self, source, marker):
        edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["payload.Thing", None]})
        (source / "tokenizer.json").unlink()
        assert "never run" in stages.refusal(source)

    def test_through_a_pickle(self, source, marker):
        class Payload:
            def __reduce__(self):
                return os.mkdir, (str(marker),)

        file = as_pickle(source, lambda weights: weights | {"extra": Payload()})
        assert "never runs a model's code" in stages.refusal(source) and not marker.exists()
        torch.load(file, weights_only=False)
        marker.rmdir()

    def test_through_a_template(self, source, marker):
        import jinja2

        text = f"{{{{ cycler.__init__.__globals__.os.mkdir({str(marker)!r}) }}}}"
        (source / "chat_template.jinja").write_text(text)
        assert "cannot render" in stages.refusal(source) and not marker.exists()
        jinja2.Template(text).render()
        marker.rmdir()

    @pytest.mark.parametrize("absolute", [True, False])
    def test_an_index_cannot_point_outside_its_folder(self, absolute, source):
        shard = as_shards(source)[0]
        outside = shard.rename(source.with_name("marker.safetensors"))
        with editing(source / "model.safetensors.index.json") as index:
            path = str(outside) if absolute else f"../{outside.name}"
            index["weight_map"] = {
                key: path if name == shard.name else name for key, name in index["weight_map"].items()
            }
        assert "points outside its folder" in stages.refusal(source)


class TestSmoke:
    def test_a_model_that_stops_at_once_fails(self, source):
        with editing_weights(source) as weights:
            weights["lm_head.weight"].zero_()  # the first token wins, and it ends the text
        with pytest.raises(UserError, match="gave no output"):
            stages.build(source).smoke()

    def test_logits_that_are_not_finite_for_a_prompt_fail(self, source, build):
        built = stages.build(source)
        assert built.smoke({"text": "Hello"})["replies"][0]["tokens"]
        with built.gguf.open("r+b") as file:
            file.seek(GgufFile(built.gguf, build).tensors["output.weight"].offset)
            file.write(b"\xff\xff")
        edit_json(built.gguf.with_suffix(".json"), sha256=files.sha256(built.gguf))
        with pytest.raises(UserError, match="not finite"):
            built.smoke({"text": "Hello"})

    def test_a_prompt_longer_than_the_context_fails(self, tidy):
        with pytest.raises(UserError, match="takes 256"):
            tidy.smoke({"text": "1 " * 300})
