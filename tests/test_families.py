"""Each family is built, and then compared with transformers from outside the workflow's own checks."""

from functools import partial

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer

import families
import stages
from families import UNSEEN, editing, pieces
from known_families import FAMILIES, saved


def assert_same_logits(built, source):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokens = tokenizer.encode(UNSEEN[0]).ids
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(source)(torch.tensor([tokens])).logits[0].numpy()
    with built.loaded() as model:
        assert model.tokenize(UNSEEN[0], add_special=True) == tokens
        np.testing.assert_allclose(model.outputs(tokens), expected, atol=0.02 * expected.std())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_ids_and_logits_of_transformers(family, tmp_path):
    source = saved(tmp_path, family)
    assert_same_logits(stages.build(source), source)


@pytest.mark.parametrize("family", ["llama 3", "qwen 2", "phi 2", "phi 3", "gpt-neox", "gemma 3"])
def test_a_config_as_transformers_4_spelt_it_gives_the_same_model(family, tmp_path):
    source = saved(tmp_path, family)
    modern = (source / "config.json").read_text()
    with editing(source / "config.json") as config:
        settings = config.pop("rope_parameters")
        if family == "gemma 3":
            config["rope_local_base_freq"] = settings["sliding_attention"]["rope_theta"]
            settings = settings["full_attention"]
            del config["layer_types"]
        neox = family == "gpt-neox"
        config["rotary_emb_base" if neox else "rope_theta"] = settings.pop("rope_theta")
        config["rotary_pct" if neox else "partial_rotary_factor"] = settings.pop("partial_rotary_factor", 1.0)
        kind = settings.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else {"type": kind, **settings}
        config["torch_dtype"] = config.pop("dtype")
    built = stages.build(source)
    (source / "config.json").write_text(modern)
    assert_same_logits(built, source)


@pytest.mark.parametrize("family", ["mixtral", "qwen 3 moe"])
def test_experts_may_be_fused_as_transformers_5_holds_them(family, tmp_path):
    source = saved(tmp_path, family)
    transformers.AutoModelForCausalLM.from_pretrained(source).save_pretrained(source, save_original_format=False)
    assert_same_logits(stages.build(source), source)


@pytest.mark.parametrize("files", [["tokenizer.model"], ["tokenizer.json"]])
def test_either_file_alone_gives_the_ids_of_sentencepiece(files, tmp_path):
    source = families.save(tmp_path / "source", "MistralForCausalLM", partial(pieces, files=files), spare_rows=3)
    processor = sentencepiece.SentencePieceProcessor(model_proto=families.sentencepiece_model(add_dummy_prefix=True))
    with stages.build(source).loaded() as model:
        for text in UNSEEN + families.shuffled_texts(200):
            assert model.tokenize(text, add_special=True) == processor.encode(text, add_bos=True)


def test_gemmas_runs_of_spaces_are_printed_as_spaces(tmp_path):
    with stages.build(saved(tmp_path, "gemma 3")).loaded() as model:
        assert b"".join(map(model.piece, model.tokenize("a\n    b"))) == b"a\n    b"


def test_a_window_that_llama_cpp_ignores_is_stated(tmp_path):
    built = stages.build(families.save(tmp_path / "source", "MistralForCausalLM", sliding_window=128))
    assert "after 128 tokens" in built.checks["positions"]["limits"][0]


def test_a_model_name_does_not_change_the_tokenizer(tmp_path):
    """llama.cpp gives any model with "phi-3" in its name the token rules of Phi-3, and no other."""
    with stages.build(saved(tmp_path, "phi 3"), name="my-finetune").loaded() as model:
        assert model.tokenize("<|a|>\nHi") == model.tokenize("<|a|>Hi")
    with stages.build(families.save(tmp_path / "other"), name="Phi-3-distilled").loaded() as model:
        assert model.tokenize("<|im_end|>\nHi") != model.tokenize("<|im_end|>Hi")


MAMBA = {"head_dim": 16, "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "shared_intermediate_size": 96}
NEMOTRON = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
NEWER = {
    "Ministral3ForCausalLM": {"head_dim": 16},
    "GraniteMoeHybridForCausalLM": MAMBA | {"layer_types": ["mamba", "attention"] * 2, "num_local_experts": 4},
    "NemotronHForCausalLM": NEMOTRON | {"hybrid_override_pattern": "M*M-"},
    "Qwen3_5ForCausalLM": LINEAR | {"head_dim": 256},
    "Llama4ForCausalLM": {"head_dim": 16, "intermediate_size_mlp": 96, "max_position_embeddings": 16384},
    "Cohere2ForCausalLM": {"sliding_window": 128},
}


@pytest.mark.parametrize("name", NEWER)
def test_a_family_that_the_converter_misreads_as_transformers_5_saves_it(name, tmp_path):
    source = families.save(tmp_path / "source", name, num_hidden_layers=4, **NEWER[name])
    assert_same_logits(stages.build(source), source)
