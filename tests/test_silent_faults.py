"""Sources whose files once passed every check and were wrong. Each is put right or refused."""

import random
import re
import subprocess
import time
from functools import partial

import httpx2
import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, processors
from transformers import core_model_loading

import families
import stages
import tiny_models
from ggufmake.llama import jinja_engine, server, template
from ggufmake.llama.tree import PINNED
from ggufmake.source import experts
from ggufmake.stages.convert.checks import chat_template, conversations, logits, tensors
from ggufmake.stages.convert.checks.outcome import Failure
from ggufmake.stages.convert.repairs import attention, routing, templates
from known_families import FAMILIES, LLAMA_3_ROPE, LONG_ROPE, YARN, saved

LONG = {"max_position_embeddings": 4096}
SLIDING, FULL = "sliding_attention", "full_attention"
ODD_YARN = YARN | {"rope_theta": 1e4, "original_max_position_embeddings": 1024, "beta_fast": 4, "beta_slow": 2}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
FAR_CASES = {
    "gemma 2 windows": ("gemma 2", {"layer_types": [FULL, SLIDING], "sliding_window": 128}),
    "gemma 3 windows": ("gemma 3", {"layer_types": [FULL] * 3 + [SLIDING] * 3, "sliding_window": 128}),
    "yarn's betas": ("llama 2", {"rope_parameters": ODD_YARN}),
    "yarn's attention factor": ("llama 2", {"rope_parameters": ODD_YARN | {"attention_factor": 1.5}}),
    "yarn's scale alone": ("qwen 3", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "a linear rope that the converter omits": ("gemma 2", {"rope_parameters": LINEAR}),
    "a long rope in a llama": ("llama 2", {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 1024}}),
}


def changed(folder, family, **settings):
    name, usual = FAMILIES[family]
    return families.save(folder / "source", name, **usual | settings)


def difference_on(built, tokens):
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(built.source, attn_implementation="eager")
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    with built.loaded() as loaded:
        actual = loaded.outputs(tokens)
    return logits.difference(actual, expected), logits.worst_token(actual, expected)[1]


def without(module, *names):
    return lambda: [setattr(module, name, lambda *_: None) for name in names]


@pytest.mark.parametrize("case", FAR_CASES)
def test_far_tokens_are_put_right_and_would_be_caught(case, tmp_path):
    family, settings = FAR_CASES[case]
    source = changed(tmp_path, family, **LONG, **settings)
    assert "differ from transformers'" in stages.refusal(
        source, sabotage=without(attention, "settle_windows", "settle_rope")
    )
    assert difference_on(stages.build(source), random.Random(0).choices(range(300, 600), k=600))[0] < 0.01


def test_a_rope_that_no_file_can_carry_is_built_with_the_length_at_which_it_starts_to_differ(tmp_path):
    rope = LLAMA_3_ROPE | {"original_max_position_embeddings": 131072}
    built = stages.build(changed(tmp_path, "qwen 3", max_position_embeddings=16384, rope_parameters=rope))
    (limit,) = built.checks["positions"]["limits"]
    length = int(re.search(r"cannot apply the llama3 rope .* after about (\d+) tokens", limit)[1])
    assert length >= 128 and difference_on(built, random.Random(0).choices(range(300, 600), k=length))[0] < 0.01


def test_but_is_refused_if_short_texts_are_wrong_too(tmp_path):
    source = changed(tmp_path, "qwen 3", **LONG, rope_parameters=ODD_YARN)
    assert "cannot apply YaRN's beta_fast" in stages.refusal(source)


def test_far_logits_that_differ_for_no_known_reason_are_refused_unless_accepted(tmp_path):
    family, settings = FAR_CASES["gemma 2 windows"]
    source, sabotage = changed(tmp_path, family, **LONG, **settings), without(attention, "settle_windows")
    assert "Around position 4096" in stages.refusal(source, sabotage=sabotage)
    checks = stages.Built(source).convert(sabotage=sabotage, accept=["positions"]).checks
    assert checks["logits"]["result"] == "passed" and "accepted" in checks["positions"]["result"]


def test_a_hybrid_that_cannot_skip_positions_reads_a_whole_text(tmp_path):
    settings = {"layer_types": ["conv", FULL], "block_auto_adjust_ff_dim": False}
    found = stages.build(families.save(tmp_path / "source", "Lfm2ForCausalLM", **settings)).checks["positions"]
    assert found["tokens"] == 256 and "only as far as token 256" in found["limits"][0]


def deepseek_v3(folder, **settings):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
    ranks = dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16)
    groups = {"n_group": 2, "topk_group": 1, "num_key_value_heads": 4}
    return families.save(folder / "source", "DeepseekV3ForCausalLM", **experts | ranks | groups | settings)


def test_deepseek_v3_scores_its_experts_by_a_sigmoid_although_its_config_does_not_say_so(tmp_path):
    source = deepseek_v3(tmp_path, routed_scaling_factor=0.3)
    found = stages.Built(source).convert(sabotage=without(routing, "settle"), accept=["logits"]).checks["logits"]
    assert 0.5 < float(re.search(r"by ([\d.]+)%", found["reason"])[1]) < 4
    assert stages.build(source).checks["logits"]["difference"] < 0.001


def test_the_tolerance_follows_the_precision_of_the_weights(tmp_path):
    (tmp_path / "narrow").mkdir()
    wide = stages.build(deepseek_v3(tmp_path)).checks["logits"]
    narrow = stages.build(deepseek_v3(tmp_path / "narrow", stored=torch.bfloat16)).checks["logits"]
    assert wide["tolerance"] == logits.LEAST_TOLERANCE < narrow["difference"] < narrow["tolerance"] < 0.04


@pytest.mark.parametrize("family", ["mixtral", "qwen 3 moe"])
def test_large_experts_stay_on_the_disk_and_are_still_compared(family, tmp_path):
    def take_all_for_large():
        experts.MOST_BYTES_COPIED = 0
        core_model_loading.MergeModulelist.convert = None  # it would copy them

    built = stages.Built(saved(tmp_path, family)).convert(sabotage=take_all_for_large)
    assert built.checks["logits"]["difference"] < 0.001


def test_the_long_rope_is_checked_and_llama_cpps_use_of_it_is_stated(tmp_path):
    found = stages.build(saved(tmp_path, "phi 3")).checks["positions"]
    assert found["tokens"] == 2048 and "context size over 512" in found["limits"][0]


def with_two_new_rows_in_its_head(source):
    with families.editing_weights(source) as weights:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][[500, 501]] *= -1
    return source


def test_a_head_that_differs_is_refused_where_the_family_cannot_hold_it(tmp_path):
    source = with_two_new_rows_in_its_head(changed(tmp_path, "gemma 2", spare_rows=30000))
    assert "lm_head.weight differs from the embedding" in stages.refusal(source)
    assert "logit for" in stages.refusal(source, sabotage=without(tensors, "require_head"))


@pytest.mark.parametrize("family", ["gemma 3", "llama 3"])
def test_and_is_kept_where_it_can(family, tmp_path):
    built = stages.build(with_two_new_rows_in_its_head(saved(tmp_path, family)))
    assert max(difference_on(built, list(range(300, 340)))) < 0.02


def with_a_citation_token(folder, kind):
    token = AddedToken("<|cite|>", special=False, normalized=False)
    if kind == "pieces":
        return families.pieces(folder, added=[token])
    tokenizer = tiny_models.byte_level_bpe(families.CHAT_TOKENS, size=600)
    tokenizer.add_tokens([token])
    return families.byte_level(folder, tokenizer)


@pytest.mark.parametrize("kind", ["bpe", "pieces"])
def test_an_added_token_that_is_not_special_prints(kind, tmp_path):
    with stages.build(
        families.save(tmp_path / "source", tokenizer=partial(with_a_citation_token, kind=kind))
    ).loaded() as model:
        assert model.piece(model.tokenize("<|cite|>")[-1], special=False) == b"<|cite|>"
        assert model.piece(model.eos, special=False) == b""


def test_a_decoder_that_llama_cpp_lacks_is_caught(tmp_path):
    source = families.save(tmp_path / "source")
    with families.editing(source / "tokenizer.json") as definition:
        swap = {"type": "Replace", "pattern": {"String": "e"}, "content": "3"}
        definition["decoder"] = {"type": "Sequence", "decoders": [definition["decoder"], swap]}
    assert "llama.cpp prints" in stages.refusal(source)


def test_no_eos_follows_a_prompt_although_the_trainer_saved_that(tmp_path):
    source = saved(tmp_path, "llama 2")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(source / "tokenizer.json"))
    tiny_models.edit_json(source / "tokenizer_config.json", add_eos_token=True)
    with stages.build(source).loaded() as model:
        assert model.tokenize("Hello", add_special=True) == tokenizer.encode("Hello").ids[:-1]


def test_a_class_under_another_name_is_found_by_its_model_type(tmp_path):
    source = families.save(tmp_path / "source")
    tiny_models.edit_json(source / "config.json", architectures=["VLlama3ForCausalLM"])
    assert stages.build(source).checks["logits"]["difference"] < 0.01


def test_a_named_template_that_fails_only_with_tools_is_refused(tmp_path):
    source, failing = families.save(tmp_path / "source"), "{% if tools %}{{ tools | pprint }}{% endif %}"
    named = [{"name": "default", "template": tiny_models.CHATML}, {"name": "tool_use", "template": failing}]
    tiny_models.edit_json(source / "tokenizer_config.json", chat_template=named)
    assert "chat template tool_use, on a chat with a tool call" in stages.refusal(source)


def test_of_llama_cpps_own_templates_three_are_rewritten_and_one_is_refused(build):
    tokens, rewritten, refused = {"bos_token": "<s>", "eos_token": "</s>"}, [], []
    for path in sorted(PINNED.folder.glob("models/templates/*.jinja")):
        written = templates.runnable(build, source := path.read_text())
        rewritten += [path.stem] * (written != source)
        try:
            chat_template.compare(build, path.stem, source, tokens, written, tokens)
        except Failure:
            refused.append(path.stem)
    assert rewritten == ["ByteDance-Seed-OSS", "GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B"]
    # transformers writes this one's tools with HTML escapes.
    assert refused == ["meetkai-functionary-medium-v3.1"]


def test_we_give_a_chat_the_token_ids_that_llama_server_does(tmp_path, build):
    source = saved(tmp_path, "llama 2")
    text = "{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}[{{ m.content }}]</s>{% endfor %}"
    built = stages.build(source, chat_template=text)
    chats, port = [conversations.PLAIN["a second question"], conversations.NULLABLE], server.free_port()
    command = server.command(build.bin("server"), ["--model", str(built.gguf), "--threads", "1"], port)
    client = httpx2.Client(base_url=f"http://{server.HOST}:{port}", trust_env=False)
    with subprocess.Popen(command) as process, built.loaded() as model:
        try:
            while not server._is_ready(port):
                assert process.poll() is None
                time.sleep(0.05)
            for chat in chats:
                prompt = client.post("/apply-template", json=chat.variables).json()["prompt"]
                theirs = client.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
                rendered = jinja_engine.render(build.bin("template"), text, chat.variables | {"bos_token": "<s>"})
                assert template.chat_tokens(model, rendered) == theirs and theirs.count(model.bos) == 1
        finally:
            process.kill()


def test_a_few_tokens_far_below_the_rest_do_not_hide_an_error():
    generator = np.random.default_rng(0)
    expected = generator.standard_normal((48, 1000), np.float32)
    expected[:, :10] -= 800
    actual = expected + generator.standard_normal(expected.shape, np.float32) / 10
    assert logits.difference(actual, expected) == pytest.approx(0.1, rel=0.1)
