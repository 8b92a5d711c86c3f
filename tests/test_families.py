"""Each family is built, and then compared with transformers from outside the workflow's own checks."""

from functools import partial

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import AddedToken, Tokenizer

import families
import stages
from families import UNSEEN, editing, pieces

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 2e4, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
PHI_3_TOKENS = [
    "<|endoftext|>",
    *(AddedToken(f"<|{n}|>", special=True, rstrip=True) for n in ("a", "b", "c", "d", "end")),
]
SPACES = [AddedToken("▁▁", normalized=False)]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def rope(theta, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **others}}


gemma = partial(pieces, style="never")
FAMILIES = {
    "llama 2": ("LlamaForCausalLM", {"tokenizer": pieces}),
    "llama 3": ("LlamaForCausalLM", {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True, "head_dim": 32}),
    "mistral": ("MistralForCausalLM", {"tokenizer": partial(pieces, style="first"), "spare_rows": 5, **rope(1e6)}),
    "mixtral": ("MixtralForCausalLM", {"tokenizer": pieces, "num_local_experts": 4}),
    "qwen 2": ("Qwen2ForCausalLM", {"rope_parameters": YARN, "spare_rows": 40}),
    "qwen 3": ("Qwen3ForCausalLM", {"head_dim": 32, "tie_word_embeddings": True, **rope(1e6)}),
    "qwen 3 moe": ("Qwen3MoeForCausalLM", {"norm_topk_prob": True, **EXPERTS}),
    "gemma": ("GemmaForCausalLM", {"tokenizer": gemma, "head_dim": 32, **rope(5e4)}),
    "gemma 2": ("Gemma2ForCausalLM", {"tokenizer": gemma, "head_dim": 32, "query_pre_attn_scalar": 32}),
    "gemma 3": (
        "Gemma3ForCausalLM",
        {
            "tokenizer": partial(gemma, files=["tokenizer.json"], added=SPACES),
            "spare_rows": 64,
            "num_hidden_layers": 6,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 8,
        },
    ),
    "phi 2": ("PhiForCausalLM", {"num_key_value_heads": 4, **rope(3e4, partial_rotary_factor=0.5)}),
    "phi 3": (
        "Phi3ForCausalLM",
        {
            "tokenizer": partial(pieces, added=PHI_3_TOKENS),
            "spare_rows": 9,
            "rope_parameters": LONG_ROPE,
            "max_position_embeddings": 2048,
            "original_max_position_embeddings": 512,
        },
    ),
    "phi 4": ("Phi3ForCausalLM", {"original_max_position_embeddings": 256, **rope(25e4)}),
    "gpt-neox": ("GPTNeoXForCausalLM", {"tie_word_embeddings": True, **rope(4e4, partial_rotary_factor=0.5)}),
    "gpt-2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 96, "n_positions": 256}),
}


def saved(folder, family):
    name, settings = FAMILIES[family]
    return families.save(folder / "source", name, **settings)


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
    assert "after 128 tokens" in built.checks["logits"]["limits"][0]


def test_a_model_name_does_not_change_the_tokenizer(tmp_path):
    """llama.cpp gives any model with "phi-3" in its name the token rules of Phi-3, and no other."""
    with stages.build(saved(tmp_path, "phi 3"), name="my-finetune").loaded() as model:
        assert model.tokenize("<|a|>\nHi") == model.tokenize("<|a|>Hi")
    with stages.build(families.save(tmp_path / "other"), name="Phi-3-distilled").loaded() as model:
        assert model.tokenize("<|im_end|>\nHi") != model.tokenize("<|im_end|>Hi")
