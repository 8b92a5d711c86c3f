"""Trained models from the Hub. They take 1.2 GB in your Hub cache."""

import importlib
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import families
import stages
from ggufmake.hub.repository import snapshot_download
from ggufmake.llama import converter
from ggufmake.llama.tree import PINNED


def fetched(name, folder):
    cached = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    (folder / "source").symlink_to(cached)
    return folder / "source"


@pytest.fixture
def smol(tmp_path):
    return fetched("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)


def test_pythia_gives_the_same_ids(tmp_path):
    source = fetched("EleutherAI/pythia-160m", tmp_path)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    with stages.build(source).loaded(vocab_only=True) as model:
        for text in families.UNSEEN:
            assert model.tokenize(text, add_special=True) == tokenizer.encode(text).ids


def test_an_embedding_model_gets_checks_and_a_smoke_test_that_fit_it(tmp_path):
    built = stages.build(fetched("sentence-transformers/all-MiniLM-L6-v2", tmp_path))
    assert built.checks["logits"]["compared"] == "hidden states"
    found = built.smoke()["embeddings"]
    assert found["dimensions"] == 384 and found["related"] > found["unrelated"] + 0.3


def test_xlm_robertas_tokenizer_is_built_with_its_limit_stated(tmp_path):
    built = stages.build(fetched("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", tmp_path))
    assert any("joins kana" in limit for limit in built.checks["token_ids"]["limits"])


def test_a_right_conversion_is_well_within_the_tolerance_and_answers(smol):
    built = stages.build(smol)
    assert built.checks["logits"]["difference"] < 0.6 * built.checks["logits"]["tolerance"]
    (reply,) = built.smoke({"chat": "What is the capital of France?"})["replies"]
    assert "Paris" in reply["text"]


def wrong_rope_base():
    """The default that llama.cpp would assume, in place of the model's 100000."""
    writer = converter.import_converter(PINNED)[1].GGUFWriter
    stock = writer.add_rope_freq_base
    writer.add_rope_freq_base = lambda self, _: stock(self, 10000.0)


def no_permutation():
    converter.import_converter(PINNED)
    importlib.import_module("conversion.llama").LlamaModel.undo_permute = False


@pytest.mark.parametrize("fault", [wrong_rope_base, no_permutation])
def test_the_logit_check_catches(fault, smol):
    assert "logits differ from transformers'" in stages.refusal(smol, sabotage=fault)


def test_flan_t5_translates(tmp_path):
    built = stages.build(fetched("google/flan-t5-small", tmp_path))
    reply = built.smoke({"text": "Translate English to German: The house is small."})["replies"][0]
    assert "Haus" in reply["text"] and reply["stopped"]
