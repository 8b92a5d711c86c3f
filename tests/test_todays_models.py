"""The families and kinds of model that are most used today. `make families` tries all the others."""

import base64

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import families
import shrunken
import stages
import tiny_models
from families import editing, editing_weights
from ggufmake.llama.gguf_file import GgufFile
from known_families import saved

MOST_USED = [
    "Qwen3_5MoeForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration", "Gemma3ForConditionalGeneration",
    "Gemma4ForCausalLM", "Mistral3ForConditionalGeneration", "DeepseekV32ForCausalLM", "Glm4MoeLiteForCausalLM",
    "MiniMaxM2ForCausalLM", "NemotronHForCausalLM", "Lfm2VlForConditionalGeneration", "ModernBertModel",
    "T5ForConditionalGeneration",
]  # fmt: skip


@pytest.mark.parametrize("name", MOST_USED)
def test_a_family_is_proved_as_transformers_saves_it(name, tmp_path):
    model = shrunken.save(source := tmp_path / "source", name)
    built = stages.build(source)
    assert built.checks["logits"]["difference"] < 0.01
    assert built.projector.exists() == hasattr(model.config, "vision_config")


@pytest.mark.parametrize("garbled", ["FSDPLlamaForCausalLM", "LLAMAForCausalLM", "PeftModelForCausalLM"])
def test_model_type_corrects_a_garbled_architecture(garbled, tmp_path):
    tiny_models.edit_json((source := families.save(tmp_path / "source")) / "config.json", architectures=[garbled])
    assert garbled in stages.build(source).checks["tensors"]["corrections"][0]


def test_tekken_alone_is_a_tokenizer(tmp_path):
    words = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"in", b"ing"]
    special = ["<unk>", "<s>", "</s>"]
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    others = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = f"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|{others}"
    sizes = {"default_vocab_size": len(words) + 3, "num_vocab_tokens": len(words), "default_num_special_tokens": 3}
    tekken = {
        "config": {"pattern": pattern, "version": "v7", **sizes},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(word).decode()} for n, word in enumerate(words)],
        "special_tokens": [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(special)],
    }
    families.network("MistralForCausalLM", len(words) + 3, sliding_window=None).save_pretrained(
        source := tmp_path / "source"
    )
    tiny_models.write_json(source / "tekken.json", tekken)
    with stages.build(source).loaded(vocab_only=True) as model:
        assert model.tokenize("in the") == [3 + words.index(b"in"), 3 + words.index(b" the")]


def test_a_tiktoken_file_is_refused_before_the_weights_are_read(tmp_path):
    source = families.save(tmp_path / "source")
    (source / "tokenizer.json").rename(source / "tiktoken.model")
    (source / "model.safetensors").unlink()
    assert "convert_tiktoken_to_fast" in stages.refusal(source)


def test_a_qwen3_reranker_is_known_by_its_card_and_its_scores_are_checked(tmp_path):
    source = saved(tmp_path, "qwen 3")
    with editing(source / "tokenizer.json") as tokenizer:
        vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
        for word in {"yes", "no"} - vocab.keys():
            vocab[word] = vocab.pop("".join(merges.pop()))
    (source / "README.md").write_text("# Qwen3-Reranker-0.6B\n")
    scores = stages.build(source).checks["scores"]
    assert scores["texts"] == 12 and scores["difference"] < 0.005


def test_embedding_gemma_keeps_its_dense_layers(tmp_path):
    source = tmp_path / "source"
    network = shrunken.save(source, "Gemma3TextModel")
    width, folders = (
        network.config.hidden_size,
        {"Transformer": [""], "Pooling": ["1_Pooling"], "Dense": ["2_Dense", "3_Dense"]},
    )
    modules = [{"path": path, "type": f"models.{kind}"} for kind, paths in folders.items() for path in paths]
    tiny_models.write_json(source / "modules.json", modules)
    (source / "1_Pooling").mkdir()
    tiny_models.write_json(source / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    matrices = [
        torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 16 for shape in ((64, width), (width, 64))
    ]
    for path, matrix in zip(folders["Dense"], matrices, strict=True):
        (source / path).mkdir()
        save_file({"linear.weight": matrix}, source / path / "model.safetensors")
        settings = {"in_features": matrix.shape[1], "out_features": len(matrix), "activation_function": "nn.Identity"}
        tiny_models.write_json(source / path / "config.json", settings | {"bias": False})
    with stages.build(source).loaded() as model, torch.no_grad():
        tokens = model.tokenize("A cat", add_special=True)
        expected = matrices[1] @ matrices[0] @ network(torch.tensor([tokens]))[0][0].mean(0)
        np.testing.assert_allclose(model.embedding(tokens), expected, atol=0.02 * float(expected.std()))


def test_mtp_layers_reach_the_file_and_a_low_bit_type(work, tmp_path, build):
    source = tmp_path / "source"
    shrunken.save(source, "Glm4MoeForCausalLM", hidden_size=256, head_dim=64, num_hidden_layers=3)
    tiny_models.edit_json(source / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    with editing_weights(source) as weights:
        weights["model.layers.2.eh_proj.weight"] = torch.ones(256, 512) / 64
        weights |= {f"model.layers.2.{norm}.weight": torch.ones(256) for norm in ("enorm", "hnorm", "shared_head.norm")}
    work.configure(models={"m": {"source": str(source), "calibration_tokens": 512}})
    work.make(file := "models/gguf/m-iq2_xs.gguf")
    tensors = GgufFile(work / file, build).tensors
    assert tensors["blk.1.attn_q.weight"].type == "iq2_xs" and tensors["blk.2.attn_q.weight"].type == "q4_K"
    assert "blk.2.nextn.eh_proj.weight" in tensors
