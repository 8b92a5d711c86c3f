import re
import subprocess

import numpy as np
import pytest

import gguf_variants
import tiny_models
from datasets_on_disk import as_parquet
from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama import memory
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model, transcript
from ggufmake.stages.evaluate import comparison, passages, reference, score, statistics
from stand_in_hub import Handler, StandInHub

BASE, FILE = "models/gguf/tiny.gguf", "models/gguf/tiny-q4_k_m.gguf"
EVALUATION = "models/reports/tiny/q4_k_m.evaluation.json"
TEXT = "<|im_end|> is only words here. " + " ".join(tiny_models.corpus()).replace("\0", "").replace("\r", "")


def evaluate(base, file, location, effort, folder):
    passages.run(base, str(location), effort, Build(threads=2), folder / "passages.json")
    reference.run(base, folder / "passages.json", Build(threads=2), folder / "reference.bin")
    score.run(file, folder / "passages.json", folder / "reference.bin", Build(threads=2), folder / "score.json")
    return files.read_json(folder / "score.json")


@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_figures_and_their_errors_are_llama_perplexitys(_converted, build, tmp_path, adds_bos):
    keys = {"tokenizer.ggml.add_bos_token": adds_bos}
    base, file = gguf_variants.rewrite(_converted / BASE, tmp_path / "base.gguf", keys), tmp_path / "file.gguf"
    subprocess.run([build.quantizer(), base, file, "q3_k_m"], check=True, capture_output=True)
    files.write_json(file.with_suffix(".json"), _converted.json(BASE[:-4] + "json") | {"sha256": files.sha256(file)})
    (tmp_path / "text.txt").write_text(TEXT)
    ours = evaluate(base, file, tmp_path / "text.txt", 0.5, tmp_path)

    tool = [build.bin("perplexity") / "llama-perplexity", "-c", "512", "-t", "2", "--kl-divergence-base", "logits"]
    run = {"cwd": tmp_path, "check": True, "capture_output": True, "encoding": "utf-8", "errors": "replace"}
    subprocess.run([*tool, "-m", base, "-f", "text.txt", "--chunks", "4"], **run)
    # llama-perplexity exits without flushing its log, so on a busy machine the last lines can be lost.
    outputs = (subprocess.run([*tool, "-m", file, "--kl-divergence"], **run).stdout for _ in range(50))
    said = next(output for output in outputs if "Same top p:" in output)
    for key, label, scale in [
        ("kl", "Mean    KLD", 1),
        ("perplexity", "Mean PPL(Q)", 1),
        ("reference_perplexity", "Mean PPL(base)", 1),
        ("perplexity_ratio", "Mean PPL(Q)/PPL(base)", 1),
        ("same_top", "Same top p", 100),
    ]:
        value, error = map(float, re.search(rf"{re.escape(label)} *: +([\d.]+) ± +([\d.]+)", said).groups())
        assert scale * ours[key]["value"] == pytest.approx(value, abs=error / 4), key
        assert scale * ours[key]["error"] == pytest.approx(error, rel=0.03), key
    assert ours["kl_99"]["value"] == pytest.approx(float(re.search(r"99\.0% +KLD: +(\S+)", said)[1]), rel=0.02)


def test_the_unquantized_file_is_no_distance_from_itself(_converted, tmp_path):
    result = evaluate(_converted / BASE, _converted / BASE, "", 0.05, tmp_path)
    assert result["kl"]["value"] == pytest.approx(0, abs=1e-7) and result["same_top"]["value"] == 1
    with (tmp_path / "reference.bin").open("r+b") as file:
        file.truncate(5000)
    with pytest.raises(UserError, match="cut short"):
        score.run(
            _converted / FILE,
            tmp_path / "passages.json",
            tmp_path / "reference.bin",
            Build(threads=2),
            tmp_path / "out",
        )


def test_a_large_vocabulary_keeps_little_and_loses_no_divergence():
    random, exact, kept = np.random.default_rng(0), [], []
    for _ in range(60):
        logits = 2.5 * random.standard_normal(150_000, np.float32)  # half of the probability is in the sampled tail
        noise = 0.3 * random.standard_normal(150_000, np.float32)
        log_p, log_q = reference.log_softmax(logits), reference.log_softmax(logits + noise)
        prediction = reference.Prediction.of(log_p, 0, random)
        assert len(bytes(prediction)) < 66_000
        exact.append(float(np.exp(log_p, dtype=np.float64) @ (log_p - log_q)))
        kept.append(prediction.divergence(log_q))
    assert np.mean(kept) == pytest.approx(np.mean(exact), rel=0.03)


def scores(divergence):
    return statistics.summarize(divergence, divergence, divergence, divergence)


def test_equal_files_are_seldom_ranked_and_a_real_gain_shows_through_hard_passages(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 2)
    random, false_alarms, found = np.random.default_rng(0), 0, 0

    def file(difficulty, level):
        luck = np.repeat(random.lognormal(sigma=0.1, size=64), 32)  # neighbouring tokens share their fortune
        return scores(level * difficulty * luck * random.exponential(size=2048))

    for _ in range(200):
        difficulty = np.repeat(random.lognormal(sigma=0.5, size=16), 128)
        one, twin, better = (file(difficulty, level) for level in (1, 1, 0.8))
        false_alarms += not comparison.within_noise({"text": one}, {"text": twin})
        found += comparison.closer_on(better, one)
    assert false_alarms <= 10 and found >= 190


def test_the_error_of_the_percentile_is_its_spread_over_texts():
    random = np.random.default_rng(0)
    results = [scores(random.exponential(size=2048))["kl_99"] for _ in range(30)]
    spread = np.std([result["value"] for result in results], ddof=1)
    assert np.mean([result["error"] for result in results]) == pytest.approx(spread, rel=0.35)


def test_the_simulated_memory_is_what_llama_cpp_really_allocates(_converted, build):
    needs = memory.overhead(build, _converted / BASE, 1024)
    with Model(build, _converted / FILE) as model, transcript() as lines, model._context(1024, 1024):
        allocated = sum(map(float, re.findall(r"buffer size = +([\d.]+) MiB", "".join(lines))))
    assert needs.cache == 1024 * 2 * 2 * 256 * 2  # tokens, layers, keys and values, width, bytes
    assert needs.total(0) / 2**20 == pytest.approx(allocated, abs=0.02)
    assert memory.overhead(build, _converted / BASE, 10**6).context == 2048


def test_a_short_text_is_used_whole_and_a_tiny_one_is_refused(_converted, build, tmp_path):
    with Model(build, _converted / BASE, vocab_only=True) as model:
        (tmp_path / "text.txt").write_text(TEXT[:400])
        (only,) = passages.chunks(build, model, str(tmp_path / "text.txt"), 2048)
        assert only.tokens == model.tokenize(TEXT[:400], parse_special=False)
        (tmp_path / "text.txt").write_text("Too short.")
        with pytest.raises(UserError, match="has only"):
            passages.chunks(build, model, str(tmp_path / "text.txt"), 2048)


class Datasets(Handler):
    """Serves its repositories as datasets, and none as a model."""

    def do_GET(self):
        if not self.path.startswith("/datasets/"):
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        self.path = self.path.removeprefix("/datasets")
        return super().do_GET()


def test_a_hub_datasets_file_scores_as_the_same_text_in_a_file_does(built, tmp_path):
    (tmp_path / "dataset/raw").mkdir(parents=True)
    (tmp_path / "dataset/raw/test.parquet").write_bytes(as_parquet(TEXT.splitlines(keepends=True)))
    (built / "my {text}.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    with StandInHub(Datasets) as hub:
        commit = hub.push("someone/words", tmp_path / "dataset")
        built.use(hub)
        texts = {"hub": f"hf://datasets/someone/words@{commit}/raw/test.parquet", "ローカル/1": "my {text}.txt"}
        built.configure(evaluation={"effort": 0.1, "texts": texts})
        built.make(EVALUATION)
        from_hub, from_file = (built.json(EVALUATION)["texts"][name] for name in texts)
        assert from_hub["text"]["digest"] == from_file["text"]["digest"] and from_hub["kl"] == from_file["kl"]

        texts = {"a": "hf://datasets/someone/words/raw/tset.parquet", "b": "hf://datasets/someone/wrods/test.txt"}
        built.configure(evaluation={"texts": texts})
        output = built.refuse(EVALUATION)
        assert "has no file raw/tset.parquet" in output and "has no dataset someone/wrods" in output
