import itertools
import os
import shutil
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch

import families
import stages
from ggufmake import config, files
from ggufmake.driver import configuring
from ggufmake.encoders.formats import LATTICES
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.stages.convert.checks import logits
from ggufmake.stages.recipe import allocation, fisher, gptq, grid, options, row_feedback, sensitivity, speed, tune
from ggufmake.stages.recipe.checkpoints import Checkpoints, Draft
from ggufmake.stages.recipe.costs import Sensitivities
from known_families import saved
from tiny_models import corpus
from workfolder import WorkFolder, rules_in

STOCK, TUNED = "models/gguf/tiny-q4_k_m.gguf", "models/gguf/tiny-best.gguf"


def uncorrelated(energy):
    return gptq.Hessian(energy.diag(), 0 * energy, 10**9)


@pytest.mark.parametrize("kind", sorted(LATTICES))
def test_the_rounded_values_are_what_ggml_reads(kind, ggml):
    random = torch.Generator().manual_seed(1)
    weights, inputs = torch.randn(37, 512, generator=random), torch.randn(300, 512, generator=random)
    weights[0], weights[1], weights[2, :256], weights[3, 7] = 0, 0.25, 0, 500
    weights[4:8] *= torch.tensor([[1e-30], [1e-6], [1e-3], [1e3]])
    weights[8], weights[9], inputs[:, 5] = weights[8].abs(), -weights[9].abs(), 0
    data, errors = gptq.quantize(ggml, kind, weights, gptq.Hessian(inputs.T @ inputs, inputs[0] * 0, 300))
    assert torch.equal(weights - torch.from_numpy(ggml.dequantize(kind, data)), errors)
    assert torch.all(errors[6:].norm(dim=1) < 0.6 * weights[6:].norm(dim=1)) and not errors[0].any()


@pytest.mark.parametrize("kind", sorted(LATTICES))
def test_the_search_for_scales_is_better_than_ggmls(kind, ggml):
    random = torch.Generator().manual_seed(2)
    weights, energy = torch.randn(128, 512, generator=random), torch.randn(512, generator=random).exp()
    theirs = weights - torch.from_numpy(ggml.dequantize(kind, ggml.quantize(kind, weights.numpy(), energy.numpy())))
    ours = gptq.quantize(ggml, kind, weights, uncorrelated(energy))[1]
    assert (ours.square() @ energy).sum() < (theirs.square() @ energy).sum()


def test_a_width_that_fits_no_block_is_kept_at_16_bits(ggml):
    weights = torch.arange(120.0).view(3, 40)
    assert not gptq.quantize(ggml, "f16", weights, uncorrelated(torch.ones(40)))[1].any()


@pytest.mark.parametrize("height", [96, 256])
def test_rows_make_up_for_each_other_as_far_as_foreseen(height, ggml):
    random = torch.Generator().manual_seed(3)
    mixing, weights = torch.randn(4, height, generator=random), torch.randn(height, 256, generator=random)
    seen, unseen = torch.randn(2, 2048, 4, generator=random) @ mixing + torch.randn(2, 2048, height, generator=random)
    relay = row_feedback.RowFeedback.fit(row_feedback.output_fisher(seen, torch.ones(len(seen))))
    quantize = partial(gptq.quantize, ggml, "q5_K", hessian=uncorrelated(torch.ones(256)))
    relayed = weights - torch.from_numpy(ggml.dequantize("q5_K", relay.quantize(weights, quantize)))
    left = (unseen @ relayed).square().sum() / (unseen @ quantize(weights)[1]).square().sum()
    assert left < 0.6 and left == pytest.approx(
        relay.remaining_cost(row_feedback.output_fisher(unseen, torch.ones(len(seen)))), rel=0.15
    )


@pytest.mark.parametrize("kind", ["q3_K", "q4_K", "iq4_nl", "q5_1", "q8_0"])
def test_compensation_lowers_the_error_on_inputs_that_it_has_not_seen(kind, ggml):
    random = torch.Generator().manual_seed(0)
    mixing, weights = torch.randn(40, 512, generator=random), torch.randn(64, 512, generator=random)
    seen, unseen = torch.randn(2, 4096, 40, generator=random) @ mixing + torch.randn(2, 4096, 512, generator=random)
    hessian = gptq.Hessian(seen.T @ seen / len(seen), seen.mean(dim=0), len(seen))

    def error(data):
        return (unseen @ (torch.from_numpy(ggml.dequantize(kind, data)) - weights).T).square().mean()

    plain = grid.encode(ggml, kind, weights.numpy(), hessian.diagonal.numpy())
    assert error(gptq.quantize(ggml, kind, weights, hessian)[0]) < 0.5 * error(plain)


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_is_the_best_that_fits(seed):
    random, kinds = np.random.default_rng(seed), "abc"
    sizes = {
        name: dict(zip(kinds, map(int, 32 * np.sort(random.integers(1, 10**7, 3))), strict=True)) for name in "vwxyz"
    }
    costs = {name: dict(zip(kinds, -np.sort(-random.random(3) * 1e-4), strict=True)) for name in sizes}
    times = {name: {"a": 1, "b": int(random.integers(1, 9)), "c": int(random.integers(1, 9))} for name in sizes}
    budget = sum(each["b"] for each in sizes.values())

    def total(table, choice):
        return sum(table[name][kind] for name, kind in zip(sizes, choice, strict=True))

    fitting = [
        each for each in itertools.product(kinds, repeat=5) if total(sizes, each) <= budget and total(times, each) <= 15
    ]
    found = tuple(allocation.solve(costs, sizes, budget, times, 15).values())
    assert found in fitting and total(costs, found) <= (1 + allocation.GAP) * min(
        total(costs, each) for each in fitting
    )


def test_every_candidate_has_a_time():
    assert set(grid.CANDIDATES) == speed.WEIGHT_TIMES.keys()


def test_a_plain_type_is_slower_on_narrow_matrices():
    """In llama-bench, this layout of GPT-2 takes 1.11 times as long as Q4_K_M's."""

    def total(qkv, up, down):
        layers = [(kind, 2304, 768) for kind in qkv] + [(kind, 3072, 768) for kind in up]
        layers += [(kind, 768, 3072) for kind in down] + [("q4_K", 768, 768)] * 12
        return sum(speed.picoseconds(*matrix) for matrix in [("q6_K", 50257, 768), *layers])

    quick, slow, mixed = ["q4_K"] * 12, ["q6_K"] * 12, ["q4_K", "q6_K"] * 6
    assert total(quick, slow, quick) / total(mixed, quick, mixed) == pytest.approx(1.11, abs=0.04)


def test_an_odd_vocabulary_loses_the_speed_of_interleaved_rows():
    assert speed.picoseconds("q4_K", 50257, 768) > 1.5 * speed.picoseconds("q4_K", 50256, 768)


def tuned_without_snakemake(built, **recipe):
    recipe = config.validated(config.Recipe, recipe, "a test", pin.TYPES).model_dump(mode="json")
    text, costs, allowed, file = (built.folder / name for name in ("text.txt", "costs", "options", "model-best.gguf"))
    text.write_text(" ".join(corpus()[:80]).replace("\0", "")[:3000])

    def run():
        os.chdir(built.folder)
        options.run(built.gguf, "best", recipe, Build(), allowed)
        sensitivity.run(built.snapshot, [], built.gguf, text, Build(threads=1), costs)
        tune.run(built.snapshot, [], built.gguf, text, costs, allowed, "best", recipe, Build(threads=1), file)

    stages.forked(run)
    return file


@pytest.mark.parametrize("family", ["llama 3", "qwen 2", "gemma 2", "phi 3", "gpt-neox", "gpt-2"])
def test_a_family_keeps_its_predictions(family, tmp_path, build):
    built = stages.build(saved(tmp_path, family))
    file, tokens = tuned_without_snakemake(built, start="q8_0"), list(range(40, 64))
    with built.loaded() as original, stages.Model(build, file) as model:
        assert logits.difference(model.outputs(tokens), original.outputs(tokens)) < 0.05


def test_experts_are_refused_until_they_are_pinned(tmp_path):
    built = stages.build(families.save(tmp_path / "source", "MixtralForCausalLM", num_local_experts=4))
    with pytest.raises(UserError, match=r"cannot measure blk.*_exps"):
        tuned_without_snakemake(built, size="1MB")
    assert tuned_without_snakemake(built, size="1MB", pin={"*_exps": "q8_0"}).stat().st_size <= 10**6


@pytest.fixture(scope="module")
def tuned(_converted, tmp_path_factory):
    work = _converted.copy(tmp_path_factory.mktemp("tuned") / "work")
    work.configure_model(calibration_tokens=4096, recipes={"Best": {"size": (work / STOCK).stat().st_size}})
    work.configure(quants=["q4_k_m", "BEST"], evaluation={"effort": 0.25})
    work.make("models/reports/tiny/index.html", "models/publish/tiny/SHA256SUMS")
    return work


def test_a_recipe_fits_its_size_and_takes_its_place_in_the_report(tuned):
    assert 0.97 < (tuned / TUNED).stat().st_size / (tuned / STOCK).stat().st_size <= 1
    report = {entry["type"]: entry for entry in tuned.json("models/reports/tiny/index.json")["files"]}
    ours, stock = (report[name]["quality"]["self-written"]["kl"]["value"] for name in ("best", "q4_k_m"))
    assert ours < stock and report["best"]["checks"]["quantized"]["result"] == "passed"
    assert 0.5 < tuned.json("models/gguf/tiny-best.json")["recipe"]["estimated_kl"] / ours < 2


def test_another_recipe_measures_nothing_again_and_keeps_its_start_and_pins(tuned, tmp_path, build):
    work = tuned.copy(tmp_path / "work")
    work.configure_model(recipes={"best": {"start": "Q4_K_M", "pin": {"blk.1.ffn_*": "IQ2_XXS", "output": "f16"}}})
    assert rules_in(work.make(TUNED)) == {"recipe_options", "tune"}
    ours, stock = (GgufFile(work / path, build).tensors for path in (TUNED, STOCK))
    changed = {name: tensor.type for name, tensor in ours.items() if tensor.type != stock[name].type}
    assert work.json("models/gguf/tiny-best.json")["tensors"]["output.weight"].startswith("f16 ")
    assert changed == {"output.weight": "f16"} | {
        f"blk.1.ffn_{part}.weight": "iq2_xxs" for part in ("up", "gate", "down")
    }


def test_the_smallest_size_is_named_and_can_be_met(tuned, tmp_path):
    work = tuned.copy(tmp_path / "work")
    work.configure_model(recipes={"best": "100kB"})
    least = int(work.refuse(TUNED).partition(" bytes)")[0].rpartition("(")[2])
    work.configure_model(recipes={"best": {"size": least, "compensate": False}})
    work.make(TUNED)
    assert least - 1000 < (work / TUNED).stat().st_size <= least


@pytest.mark.parametrize(
    ("target", "checkpoint", "message"),
    [
        (TUNED, "done", "Resuming tiny-best.gguf"),
        ("models/recipes/tiny.sensitivity.safetensors", "backward", "Resuming the measuring"),
    ],
)
def test_a_killed_job_resumes_to_the_same_bytes(target, checkpoint, message, tuned, tmp_path):
    work = tuned.copy(tmp_path / "work")
    (work / target).unlink()
    process = work.start(target, start_new_session=True)
    while process.poll() is None and not any(work.path.glob(f"models/.work/drafts/*/*/{checkpoint}")):
        time.sleep(0.001)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    assert message in work.make(target)
    assert files.sha256(work / target) == files.sha256(tuned / target)
    assert not any(work.path.glob("models/.work/drafts/*"))


def test_a_published_recipe_rebuilds_to_the_same_bytes(tuned, tiny, tmp_path):
    published, empty = shutil.copytree(tuned / "models/publish/tiny", tmp_path / "p"), WorkFolder(tmp_path / "empty")
    assert "same kind of CPU" in (published / "README.md").read_text()
    assert "has the same bytes" in empty.make("rebuild", published / "tiny-best.json", "--source", tiny)


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ({"best": {}}, "needs a `size`"),
        ({"best": "4,5GB"}, "without a comma"),
        ({"q4_k_m": "1GB"}, "cannot name a recipe"),
        ({"best": {"start": "q4km"}}, "Did you mean q4_k_m"),
        ({"best": {"size": "1GB", "pin": {"output": "q6k"}}}, "Did you mean q6_K"),
        ({"bets": "1GB"}, "Did you mean bets"),
    ],
)
def test_a_mistaken_recipe_is_named(recipes, message):
    with pytest.raises(UserError, match=message):
        configuring.load([config.SHIPPED], {"models": {"m": {"source": "a/b", "recipes": recipes}}, "quants": ["best"]})


def test_a_type_that_would_overflow_on_huge_activations_is_not_chosen(tmp_path, build):
    source = saved(tmp_path, "llama 3")
    with families.editing_weights(source) as weights:
        weights["model.layers.0.post_attention_layernorm.weight"] *= 1000
    built = stages.build(source)
    file = tuned_without_snakemake(built, size="1GB")
    costs = Sensitivities.read(built.folder / "costs").costs
    assert costs["blk.0.ffn_down.weight"]["f16"] == fisher.RUINOUS_COST > 1000 * costs["blk.1.ffn_down.weight"]["f16"]
    with stages.Model(build, file) as model:
        assert np.isfinite(model.outputs(list(range(40, 64)))).all()


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedding_pays_for_rounded_activations_only_where_it_is_also_the_head(tied, tmp_path):
    source = families.save(tmp_path / "source", hidden_size=256, tie_word_embeddings=tied)
    with families.editing_weights(source) as weights:  # as in GPT-2, one huge input coarsens the rest of its block
        weights["model.norm.weight"][0] *= 300
        weights["model.embed_tokens.weight" if tied else "lm_head.weight"][:, 0] = 0
    built = stages.build(source)
    tuned_without_snakemake(built, size="1GB")
    costs = Sensitivities.read(built.folder / "costs").costs["token_embd.weight"]
    assert (costs["q6_K"] > costs["q5_0"]) == tied


def test_a_draft_whose_file_was_deleted_starts_again(tuned, tmp_path, build):
    base = GgufFile(tuned / "models/gguf/tiny.gguf", build)

    def opened():
        return Draft(Checkpoints(tmp_path / "desk", "key"), base, {})

    draft = opened()
    draft.write("output.weight", base.data("output.weight"))
    draft.checkpoint()
    assert opened().done == ["output.weight"]
    draft.path.unlink()
    assert opened().done == [] and opened().done == []
