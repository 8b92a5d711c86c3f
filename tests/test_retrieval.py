"""Reports on embedding models and rerankers, with two small trained ones from the Hub."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gguf_variants
import stages
from ggufmake.console import Progress
from ggufmake.errors import UserError
from ggufmake.hub.repository import snapshot_download
from ggufmake.llama import converter_settings
from ggufmake.llama.retrieval import Retriever
from ggufmake.stages.evaluate import passages, reference, retrieval, score
from ggufmake.text import searches
from serving import serving
from workfolder import WorkFolder

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TYPES = ["q2_k", "q8_0"]


def fetched(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    work = WorkFolder(tmp_path_factory.mktemp("retrieval") / "work")
    work.configure(models={"reranker": str(fetched(RERANKER))}, quants=TYPES, evaluation={"effort": 0.1})
    work.make("models/reports/reranker/index.html")
    return work


def scored(build, base, gguf, location, folder):
    trial, expected, found = (folder / name for name in ("passages.json", "reference.bin", "score.json"))
    passages.run(base, location, 0.2, build, trial)
    reference.run(base, trial, build, expected)
    score.run(gguf, trial, expected, build, found)
    return json.loads(found.read_text())


def test_the_report_ranks_the_files_by_cosine_and_overlap(reported):
    data = reported.json("models/reports/reranker/index.json")
    small, large = (entry["quality"]["sample"] for entry in data["files"])
    assert 0.9 < small["cosine"]["value"] < 0.995 < large["cosine"]["value"] < 1
    assert 0.5 < small["top_ten_overlap"]["value"] < large["top_ten_overlap"]["value"]
    assert data["recommendation"]["type"] == "q8_0" and data["files"][0]["speed"]["prompt"]["value"] > 0
    page = (reported / "models/reports/reranker/index.html").read_text()
    assert "top-ten overlap" in page and "KL" not in page


def test_an_embedding_model_is_judged_against_what_transformers_computes(build, tmp_path):
    (source := tmp_path / "source").symlink_to(fetched(EMBEDDER))
    base, small = stages.build(source).gguf, tmp_path / "small.gguf"
    subprocess.run([build.quantizer(), base, small, "q4_0"], check=True, capture_output=True)
    found = scored(build, base, small, "", tmp_path)
    assert 0.9 < found["cosine"]["value"] < 0.99 and 0.6 < found["top_ten_overlap"]["value"] < 1

    trial = json.loads((tmp_path / "passages.json").read_text())
    ours = np.fromfile(tmp_path / "reference.bin", "<f4").reshape(len(trial["inputs"]), -1)
    tokenizer, model = (kind.from_pretrained(source) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    with torch.no_grad():
        for text, vector in zip(trial["queries"], ours, strict=False):
            expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
            assert np.allclose(vector, expected, atol=0.01)


def test_a_rerankers_scores_are_those_that_serve_gives(reported, build):
    file, query = "models/gguf/reranker-q8_0.gguf", "Why does bread rise?"
    documents = ["Yeast gives off gas, which makes the dough rise.", "Saturn has rings."]
    with Retriever(build, reported / file, for_generation=True) as model:
        ours = model.pooled([model.pair(query, each) for each in documents], Progress("", 2))[:, 0]
    with serving(reported, file) as (client, _):
        results = client.post("/rerank", body={"query": query, "documents": documents}, cast_to=object)["results"]
    assert [result["relevance_score"] for result in results] == pytest.approx(ours, abs=0.05)
    check = reported.json("models/gguf/reranker.json")["checks"]["scores"]
    assert check["difference"] < check["tolerance"] / 5 and "second segment" in check["limits"][0]


def test_a_reranker_without_its_pooler_as_stock_converts_it_is_refused(tmp_path):
    def drop_the_pooler():
        converter_settings.tensor_name = lambda _, name: name

    (tmp_path / "source").symlink_to(fetched(RERANKER))
    assert "scores differ from transformers'" in stages.refusal(tmp_path / "source", sabotage=drop_the_pooler)


def test_pick_meets_a_cosine_and_refuses_a_kl(reported):
    limit = (reported / "models/gguf/reranker-q2_k.gguf").stat().st_size + 1000
    output = reported.make(
        "pick", "reranker", "--cosine", 0.9, "--overlap", 0.5, "--size", limit, "--json", stderr=None
    )
    result = json.loads(output)
    assert result["type"] == "q2_k" and 0.9 < result["cosine"] < 0.995 and result["overlap"] > 0.5
    assert "Use --cosine or --overlap" in reported.refuse("pick", "reranker", "--kl", 0.05)


def test_a_decoder_that_embeds_is_judged_on_a_users_text_with_no_manifest(_converted, build, tmp_path):
    file = gguf_variants.rewrite(
        _converted / "models/gguf/tiny.gguf", tmp_path / "last.gguf", {"llama.pooling_type": 3}
    )
    file.with_suffix(".json").unlink()
    rows = (json.dumps({"text": f"Document {number} is about 東京."}) for number in range(40))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    result = scored(build, file, file, str(tmp_path / "rows.jsonl"), tmp_path)
    assert result["text"]["passages"] == 40 and result["lowest_cosine"] > 0.9999
    with Retriever(build, file) as model:
        first, second = model.pooled([[5, 6, 7]] * 2, Progress("", 2))
    assert np.array_equal(first, second)


def test_the_figures_of_a_known_change():
    expected = np.arange(8 * 30, dtype=np.float32).reshape(8, 30)
    actual = 2 * expected + 7
    about = {"queries": 8, "shortlist": 30}
    assert retrieval.summarize(actual.reshape(-1, 1), expected.reshape(-1, 1), about)["lowest_cosine"] == pytest.approx(
        1
    )
    actual[0] = actual[0, ::-1]
    found = retrieval.summarize(actual.reshape(-1, 1), expected.reshape(-1, 1), about)
    figures = [found[name]["value"] for name in ("cosine", "top_ten_overlap", "same_top")]
    assert figures == pytest.approx([6 / 8, 7 / 8, 7 / 8]) and found["lowest_cosine"] == pytest.approx(-1)


def test_questions_are_the_queries_or_else_openings_are():
    documents = [f"Fact {number}: {'word ' * 20}".strip() for number in range(30)]
    questions = [f"質問{number}は？" for number in range(8)]
    assert searches.cut("\n".join(questions + documents * 2), "", 99, 99) == searches.Search(questions, documents)
    search = searches.cut("\n\n".join(documents), "", 10, 99)
    assert (
        len(search.queries) == 10 and documents[3].startswith(search.queries[1]) and search.queries[1] != documents[3]
    )
    assert len(searches.cut("".join(f"{number}番。" for number in range(4000)), "", 8, 30).documents) == 30
    with pytest.raises(UserError, match="too few documents"):
        searches.cut("\n".join(documents[:29]), "", 8, 30)
