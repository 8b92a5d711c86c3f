"""Adapters that are trained here, and compared with what peft computes from them."""

import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import families
import stages
from families import editing_weights
from ggufmake.llama.adapter import AdaptedModel
from ggufmake.llama.runtime import Model
from tiny_models import edit_json
from workfolder import WorkFolder

TOKENS = list(range(40, 64))
KINDS = {
    "plain": {"target_modules": "all-linear"},
    "rank-stabilised, with patterns": {
        "target_modules": ["q_proj", "k_proj", "down_proj"],
        "use_rslora": True,
        "rank_pattern": {"k_proj": 2},
        "alpha_pattern": {"down_proj": 3},
    },
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
}
ONLY_MERGED = {
    "DoRA": {"target_modules": ["q_proj", "up_proj"], "use_dora": True},
    "a whole module": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
}


def train(source, folder, **options):
    """Teaches the model a few tokens. Returns peft's logits for them."""
    torch.manual_seed(0)
    base, ids = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), torch.tensor([TOKENS])
    before = base(ids).logits[0].detach().numpy()
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **options))
    optimiser = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 5e-3)
    for _ in range(10):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    model.eval().save_pretrained(folder)
    after = model(ids).logits[0].detach().numpy()
    assert np.abs(after - before).max() > 0.5 * after.std(), "the adapter must matter"
    return after


def assert_gives(model, expected):
    np.testing.assert_allclose(model.outputs(TOKENS), expected, atol=0.03 * expected.std())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("lora") / "source")


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


@pytest.mark.parametrize("kind", KINDS | ONLY_MERGED)
def test_a_merged_adapter_gives_pefts_logits(kind, source, tmp_path):
    expected = train(source, tmp_path / "adapter", **(KINDS | ONLY_MERGED)[kind])
    with stages.build(source, adapter=tmp_path / "adapter").loaded() as model:
        assert_gives(model, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_gguf_adapter_gives_pefts_logits(kind, source, tmp_path, build):
    expected = train(source, tmp_path / "adapter", **KINDS[kind])
    built = stages.build(source, adapter=tmp_path / "adapter", merge=False)
    with AdaptedModel(build, built.gguf, built.lora) as model:
        assert_gives(model, expected)


@pytest.mark.parametrize("kind", ONLY_MERGED)
def test_what_a_gguf_adapter_cannot_hold_is_sent_to_merging(kind, source, tmp_path):
    train(source, tmp_path / "adapter", **ONLY_MERGED[kind])
    assert "merge: true" in stages.refusal(source, adapter=tmp_path / "adapter", merge=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "settings", "modules"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, ["embed_tokens", "o_proj"]),
        ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}, ["c_attn", "c_proj"]),
    ],
)
def test_tied_and_transposed_weights_merge_as_in_peft(name, settings, modules, tmp_path):
    source = families.save(tmp_path / "source", name, **settings)
    expected = train(source, tmp_path / "adapter", target_modules=modules)
    with stages.build(source, adapter=tmp_path / "adapter").loaded() as model:
        assert_gives(model, expected)


def test_a_broken_or_foreign_adapter_is_refused_by_name(source, tmp_path):
    train(source, adapter := tmp_path / "adapter", target_modules=["q_proj"])
    wider = families.save(tmp_path / "wider", hidden_size=128)
    assert "q_proj.weight of [64, 64]" in stages.refusal(wider, adapter=adapter)
    with editing_weights(adapter, "adapter_model.safetensors") as weights:
        weights[name := next(iter(weights))][0, 0] = torch.nan
    assert name in stages.refusal(source, adapter=adapter)
    edit_json(adapter / "adapter_config.json", peft_type="IA3")
    assert "peft_type IA3" in stages.refusal(source, adapter=adapter)


def test_the_workflow_builds_ships_and_rebuilds_both_forms(built, tiny, hub, build, tmp_path):
    expected = train(tiny, adapter := tmp_path / "adapter", target_modules="all-linear")
    hub.push("lab/adapter", adapter)
    built.use(hub)
    built.configure_model(adapter={"source": "lab/adapter", "merge": False})
    assert built.stale() == {"resolve_adapter", "download_adapter", "convert_adapter", "summarize_model"}
    built.configure_model("merged", source=str(tiny), adapter=str(adapter))
    built.make("models/publish/tiny/SHA256SUMS", "models/gguf/merged.gguf")
    lora = built / "models/publish/tiny/tiny-lora.bin"
    with AdaptedModel(build, built / "models/gguf/tiny.gguf", lora) as model:
        assert_gives(model, expected)
    with Model(build, built / "models/gguf/merged.gguf") as model:
        assert_gives(model, expected)

    empty = WorkFolder(tmp_path / "empty")
    empty.use(hub)
    assert "has the same bytes" in empty.make("rebuild", lora.with_suffix(".json"), "--source", tiny)
    assert "has the same bytes" in empty.make("rebuild", built / "models/gguf/merged.json", "-j1")
    edit_json(adapter / "adapter_config.json", lora_alpha=16)
    assert built.stale("models/gguf/merged.gguf") == {"download_adapter", "pad_vocab", "convert"}
