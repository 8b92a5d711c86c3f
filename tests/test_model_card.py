"""The model card: what a publisher puts in it, and what a downloader gets from following it."""

import re
import shlex
import subprocess
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from ggufmake import files
from ggufmake.driver.disk import ROUGH_BITS
from ggufmake.errors import UserError
from ggufmake.hub.card_header import Card
from ggufmake.llama import hub_choice, server
from ggufmake.llama.memory import Overhead
from ggufmake.stages.publish import markdown, model_card, usage
from ggufmake.stages.publish.release import Measured, Release, leading
from receiving_hub import TOKEN, ReceivingHub
from tiny_models import lora

REPOSITORY, FOLDER = "someone/tiny-GGUF", "models/publish/tiny"
WORDS = "## 使い方\n\nMy *own* words."


@pytest.fixture(scope="module")
def published(_converted, tmp_path_factory):
    """With neither of the two types that llama.cpp looks for first, so that it takes whichever file comes first."""
    work = _converted.copy(tmp_path_factory.mktemp("published") / "work")
    (work / "my card.md").write_text(f"---\nlanguage: [ja]\ntags:\n---\n{WORDS}\n", "utf-8-sig", newline="\r\n")
    entry = {"publish_to": REPOSITORY, "card_text": "my card.md", "publish_unquantized": True}
    entry["adapter"] = {"source": str(lora(work / "../adapter")), "merge": False}
    work.configure_model(**entry)
    work.configure(quants=["q2_k", "q6_k", "q4_k_l"], evaluation={"effort": 0.1})
    with ReceivingHub() as hub:
        work.use(hub)
        work.env["HF_TOKEN"], work.hub = TOKEN, hub
        work.make(f"{FOLDER}/SHA256SUMS", "models/reports/tiny/index.html")
        work.make("publish", "tiny", "--public")
        work.card = Card.read(work / FOLDER / "README.md")
        yield work


def test_the_card_and_the_modelfile_lead_with_the_reports_choice(published):
    advice, uploaded = (
        published.json("models/reports/tiny/index.json")["recommendation"],
        published.hub.files(REPOSITORY),
    )
    assert advice["type"] == "q4_k_l" and "FROM ./tiny-q4_k_l.gguf\n" in uploaded["Modelfile"].decode()
    body = published.card.body
    assert "**Start with Q4_K_L:**" in body and advice["reason"] in body
    assert f"ollama run hf.co/{REPOSITORY}:tiny-q4_k_l.gguf" in body
    assert "](quality.png)" in body and uploaded["quality.png"].startswith(b"\x89PNG")
    assert not published.stale(f"{FOLDER}/SHA256SUMS")


def test_the_files_are_linked_by_size_and_the_details_are_folded(published):
    shown = published.card.body.partition("<details>")[0]
    linked = re.findall(rf"^\| \[.*?\]\(https://huggingface.co/{REPOSITORY}/resolve/main/(.*?)\)", shown, re.MULTILINE)
    sizes = [len(published.hub.files(REPOSITORY)[name]) for name in linked]
    assert len(linked) == 4 and sizes == sorted(sizes) and "passed:" not in shown
    assert linked[-1] == "tiny-f16.gguf" and (published / FOLDER / linked[-1]).samefile(
        published / "models/gguf/tiny.gguf"
    )
    assert published.make("verify", *(f"{FOLDER}/{name}" for name in linked)).count(": OK") == 4


def test_the_publishers_words_stay_while_the_rest_of_the_card_follows_the_config(published, tmp_path):
    assert published.card.header["language"] == ["ja"] and "tags" not in published.card.header
    work = published.copy(tmp_path / "work")
    work.configure(quants=["q2_k", "q6_k"])
    assert work.ran(f"{FOLDER}/SHA256SUMS") == {"report", "publish"}
    body = Card.read(work / FOLDER / "README.md").body
    assert WORDS in body and "Start with Q6_K" in body and "q4_k_l" not in body.lower()
    (work / "my card.md").write_text("Other words.")
    assert work.stale(f"{FOLDER}/SHA256SUMS") == {"publish"}


@pytest.mark.parametrize("as_on_the_card", [True, False], ids=["tagged", "bare"])
def test_llama_cpp_fetches_a_model_and_never_the_adapter(published, build, tmp_path, as_on_the_card):
    command = re.search(r"^llama-server (-hf .*)", published.card.body, re.MULTILINE)[1]
    options = shlex.split(command) if as_on_the_card else ["-hf", REPOSITORY]
    hub = published.hub
    listing = hub.files(REPOSITORY)  # the Hub promises no order, so the adapter goes first
    hub.commit(REPOSITORY, dict(sorted(listing.items(), key=lambda file: "lora" not in file[0])))
    hub.requests.clear()
    program = [build.bin("server") / "llama-server", *options, "--host", server.HOST, "--port", str(server.free_port())]
    environment = {"HOME": str(tmp_path), "LLAMA_CACHE": str(tmp_path), "MODEL_ENDPOINT": hub.address}
    with subprocess.Popen(program, cwd=published / FOLDER, env=environment, stderr=subprocess.PIPE) as process:
        has_started = any(b"listening" in line for line in process.stderr)
        process.kill()
    assert has_started and hub.downloads() == ["tiny-q4_k_l.gguf" if as_on_the_card else "tiny-f16.gguf"]


def test_our_list_of_what_is_no_model_is_llama_cpps(build):
    source = files.read_text(build.tree.folder / "common/download.cpp")
    keywords = re.findall(r'\{ "\w+", +"([\w-]+)", +(?:true|false), +&common_download_opts', source)
    assert {*keywords, *re.findall(r'filename\.find\("(\w+)"\)', source)} == set(hub_choice.OTHER_KINDS)


@pytest.fixture
def release(_converted):
    """Makes one of a 7B model in some types, without a report."""
    record = _converted.json("models/gguf/tiny-q4_k_m.json")
    reports = [_converted.json(f"models/reports/tiny/q4_k_m.{kind}.json") for kind in ("stats", "smoke")]

    def of(*quants, name="big", **changes):
        records = [record | {"type": quant, "size": int(ROUGH_BITS[quant] * 7e9 / 8)} | changes for quant in quants]
        offered = [
            Measured(f"{name}-{each['type']}.gguf", each, ROUGH_BITS[each["type"]], *reports, {}) for each in records
        ]
        overhead = Overhead(4096, 5 * 10**8, 10**8)
        return Release(
            name, "text", "a/b", offered, leading(offered, None), None, None, None, None, overhead, {}, [], []
        )

    return of


@pytest.mark.parametrize(
    ("quants", "expected"),
    [
        ("q2_k q4_k q4_k_m q8_0", "q4_k_m"),
        ("q2_k q4_k_s q5_k_m", "q4_k_s"),
        ("q2_k q6_k f16", "q6_k"),
        ("iq1_s q2_k", "q2_k"),
    ],
)
def test_without_a_report_the_type_nearest_q4_k_m_leads(release, quants, expected):
    assert release(*quants.split()).lead.type == expected


def test_each_amount_of_memory_gets_the_best_file_that_fits_with_its_context(release):
    body = model_card.compose(release("q2_k", "q3_k_m", "q4_k_m", "q8_0"), Card(), []).body
    assert re.findall(r"^\| (\d+) GB \| (\w+)", body, re.MULTILINE) == [("4", "Q2_K"), ("6", "Q4_K_M"), ("12", "Q8_0")]


@pytest.mark.parametrize("name", ["my-imatrix-model", "from-q4_k_m-merge"])
def test_a_file_that_its_type_would_not_find_is_named_in_full(release, name):
    commands = usage.from_the_hub(release("q2_k", "q4_k_m", name=name))
    assert commands[0] == f"llama-cli -hf a/b --hf-file {name}-q4_k_m.gguf"


def test_embedding_models_and_rerankers_get_their_own_commands(release):
    embedding, reranker = (
        usage.from_the_hub(replace(release("q8_0"), kind=kind)) for kind in ("embedding", "reranker")
    )
    assert embedding == ["llama-server -hf a/b:Q8_0 --embeddings", "ollama pull hf.co/a/b:Q8_0"]
    assert reranker == ["llama-server -hf a/b:Q8_0 --reranking"]


def test_limits_are_shown_unfolded_and_a_gguf_source_names_its_repository(release):
    source = {"source": "lab/big-GGUF/f16/big.gguf", "commit": "abc", "files": {}}
    checks = {"logits": {"result": "passed", "limits": ["it differs after 128 tokens"]}}
    checks |= {name: {"result": "not run", "reason": "there is no original"} for name in ("token_ids", "decoding")}
    card = model_card.compose(release("q2_k", "q8_0", source=source, checks=checks), Card(), [])
    assert card.body.partition("<details>")[0].count("- it differs after 128 tokens.") == 1
    assert "\n- Checks of token ids, decoding: not run: there is no original.\n" in card.body
    assert card.header["base_model"] == "lab/big-GGUF" and "huggingface.co/lab/big-GGUF/tree/abc)" in card.body


def test_other_peoples_text_stays_text():
    text = "<|cite|> *a* _b_ q4_k_m [c](d) ![e](f) `g` &amp; ~~h~~ \\ <b>"
    rendered = MarkdownIt("js-default", {"html": True}).parse(markdown.table(["x"], [[markdown.plain(text)]]))
    (cell,) = [token for token in rendered if token.type == "inline"][1].children
    assert (cell.type, cell.content) == ("text", text)


@pytest.mark.parametrize(("header", "complaint"), [("license: [", "is not YAML"), ("just words", "holds no settings")])
def test_a_broken_header_in_the_publishers_file_is_explained(tmp_path, header, complaint):
    (tmp_path / "card.md").write_text(f"---\n{header}\n---\nWords.")
    with pytest.raises(UserError, match=complaint):
        Card.read(tmp_path / "card.md")
