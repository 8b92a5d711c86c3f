import json
import os
import shutil
import time

import pytest

import tiny_models
from imatrices import write_imatrix
from workfolder import WorkFolder, rules_in, steps_in

AFTER_QUANTIZE = {"stats", "smoke", "summarize_model"}
FROM_CONVERT = {"convert", "quantize", *AFTER_QUANTIZE}
FROM_DOWNLOAD = {"download", "pad_vocab", *FROM_CONVERT}
BASE, FILE, SUMMARY = "models/gguf/tiny.gguf", "models/gguf/tiny-q4_k_m.gguf", "models/reports/tiny/summary.txt"
CORPUS, IMATRIX = "models/imatrix/tiny.corpus.txt", "models/imatrix/tiny.imatrix.gguf"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The same model after more training."""
    return tiny_models.llama(tmp_path_factory.mktemp("sources") / "other", seed=1)


@pytest.fixture
def source(built, tiny):
    """A copy of the source inside the work folder, which `built` uses and a test may change."""
    folder = shutil.copytree(tiny, built / "lab/tiny")
    built.configure_model(source="lab/tiny")
    assert built.ran() == {"download", "summarize_model"}
    return folder


def replace_keeping_size_and_date(path, content):
    """As `rsync --times` or `cp -p` may."""
    stat = path.stat()
    assert len(content) == stat.st_size and content != path.read_bytes()
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_a_new_type_builds_only_that_type(built):
    before = built.dates()
    built.configure(quants=["q4_k_m", "Q8_0"])
    output = built.make()
    assert rules_in(output) == {"quantize", *AFTER_QUANTIZE}
    assert not [step for step in steps_in(output) if "q4_k_m" in step]
    assert built.dates().items() > before.items()


def test_a_new_prompt_reruns_only_the_smoke_test(built):
    built.configure_model(prompts=["Something else"])
    assert built.ran() == {"smoke", "summarize_model"}
    assert built.json("models/reports/tiny/q4_k_m.smoke.json")["replies"][0]["prompt"] == "Something else"


def test_another_llama_cpp_reruns_what_depends_on_it(built, build):
    built.configure(llama_cpp={"cmake_options": ["-DGGML_OPENMP=OFF"]})
    assert built.stale() == {"fetch_llama_cpp", "build_llama_cpp", *FROM_CONVERT}
    built.configure(llama_cpp={"path": str(build.bin("quantize"))})
    assert built.stale() == {"quantize", *AFTER_QUANTIZE}


def test_turning_the_encoders_off_reruns_nothing(built):
    built.configure(fast_encoders=False)
    assert built.stale() == set()


def test_no_edit_to_our_code_makes_anything_stale(built, code):
    built.use_code(code)
    for path in (*code.rglob("*.py"), *code.rglob("*.smk"), code / "envs/conda.yaml"):
        path.write_text(path.read_text().replace("{JOB} ", "{JOB}  ") + "# An edit.\n")
    assert built.stale() == set()


def test_a_raised_revision_reruns_its_step_and_the_same_bytes_stop_the_chain(built, code):
    built.use_code(code)
    table, before = code / "scripts/ggufmake/revisions.py", built.dates()
    table.write_text(table.read_text() + 'REVISIONS["pad_vocab"] += 1\nREVISIONS["quantize"] += 1\n')
    assert built.states()[FILE] == "stale: this ggufmake corrects the quantize step"
    assert built.ran() == {"pad_vocab", "quantize", "summarize_model"}
    assert built.dates() == before and built.stale() == set()


@pytest.mark.parametrize("how", ["deleted", "copied", "shared"])
def test_nothing_depends_on_snakemakes_own_folder(built, other, tmp_path, how):
    work = WorkFolder(tmp_path / "second")
    shutil.copy(built / "config.yaml", work.path)
    if how == "deleted":
        shutil.rmtree((work := built) / ".snakemake")
    elif how == "copied":
        shutil.copytree(built / "models", work / "models", copy_function=shutil.copyfile)
    else:
        (work / "models").symlink_to(built / "models")
    before = work.digests()
    assert work.stale() == set()
    work.configure_model(source=str(other))
    assert work.ran("models/gguf/tiny-q8_0.gguf") == {"download", "pad_vocab", "convert", "quantize"}
    assert work.digests()["tiny.gguf"] != before["tiny.gguf"]
    assert work.stale() == {"quantize", *AFTER_QUANTIZE}


def test_a_folder_that_has_lost_its_records_keeps_its_files(built):
    for name in ("models/records", ".snakemake", "models/logs"):
        shutil.rmtree(built / name)
    assert built.ran() <= AFTER_QUANTIZE | {"fetch_llama_cpp", "build_llama_cpp"}


def test_a_folder_is_never_written_to_and_is_rebuilt_when_it_changes(built, source, other):
    weights = source / "model.safetensors"
    (source / "notes.txt").write_text("Not a file of the model's.")
    assert built.stale() == set()
    replace_keeping_size_and_date(weights, (other / weights.name).read_bytes())
    before = {path: path.stat().st_ctime_ns for path in [source, *source.rglob("*")]}
    assert built.ran(BASE) == {"download", "pad_vocab", "convert"}
    assert before == {path: path.stat().st_ctime_ns for path in [source, *source.rglob("*")]}


def test_what_leaves_the_content_alone_reruns_nothing(built, source, tmp_path):
    for path in (*source.iterdir(), *built.path.glob("models/*/*.*")):
        path.chmod(0o600)
        os.utime(path, (0, time.time() + 100))
    shutil.copytree(built.path, tmp_path / "backup", copy_function=os.link)
    for spelling in ("lab/tiny/", "./lab//tiny"):
        built.configure_model(source=spelling)
        assert built.ran() == set()
    for typo in (
        {"source": "./lab/tinny"},
        {"stop_tokens": ["<|im_edn|>"]},
        {"prompts": [{"chat": "Hi", "expect": "?!?!"}]},
    ):
        right = (built / "config.yaml").read_text()
        built.configure_model(**typo)
        built.refuse()
        (built / "config.yaml").write_text(right)
        assert built.ran() == set() and set(built.states().values()) == {"fresh"}


def test_a_new_readme_changes_the_manifests_and_no_gguf(built, source):
    before = built.dates()
    (source / "README.md").write_text((source / "README.md").read_text() + "More words.")
    assert built.ran(BASE) == {"download", "pad_vocab", "convert"}
    assert built.ran() == {"summarize_model"}
    assert built.dates() == before
    assert built.json("models/gguf/tiny-q4_k_m.json")["source"] == built.json("models/gguf/tiny.json")["source"]
    assert built.stale() == set()


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        (BASE, "convert"),
        (FILE, "quantize"),
        ("models/gguf/tiny-q4_k_m.json", "quantize"),
        ("models/reports/tiny/q4_k_m.stats.txt", "stats"),
        (SUMMARY, "summarize_model"),
    ],
)
def test_an_output_that_is_deleted_or_cut_short_is_made_again(built, name, rule):
    before = built.digests()
    os.truncate(built / name, (built / name).stat().st_size * 2 // 3)
    assert f"stale: {name} is cut short" in built.states().values()
    assert built.ran() == {rule}
    (built / name).unlink()
    assert built.stale() == {rule}
    assert built.digests().items() <= before.items()


def test_without_the_unquantized_file_only_what_is_missing_is_made(built):
    (built / BASE).unlink()
    assert built.ran(FILE, SUMMARY) == set()
    assert built.ran("models/gguf/tiny-q8_0.gguf", SUMMARY) == {"convert", "quantize"}


@pytest.mark.parametrize("pattern", ["lab/tiny", "lab/tiny/model.safetensors"])
def test_a_source_that_has_gone_keeps_its_kind_and_its_files_still_serve(built, source, hub, other, pattern):
    hub.push("lab/tiny", other)
    built.use(hub)
    shutil.rmtree(source) if pattern == "lab/tiny" else (built / pattern).unlink()
    before = built.digests()
    assert built.ran("models/gguf/tiny-q8_0.gguf", SUMMARY) == {"quantize"}
    built.make("models/publish/tiny/SHA256SUMS")
    assert "apache-2.0" in (built / "models/publish/tiny/README.md").read_text()
    built.configure_model(stop_tokens=["<|endoftext|>"])
    assert "failed  download tiny" in built.refuse()
    assert built.digests().items() > before.items() and not hub.requests


def test_a_hub_model_is_not_replaced_by_a_new_folder_of_its_name(work, hub, tiny, other):
    hub.push("lab/tiny", tiny)
    work.use(hub)
    work.configure(models={"tiny": "lab/tiny"})
    work.make("models/hf/tiny.snapshot.json")
    shutil.copytree(other, work / "lab/tiny")
    assert work.stale("models/hf/tiny.snapshot.json") == set()
    work.configure(models={"tiny": "./lab/tiny"})
    assert work.stale("models/hf/tiny.snapshot.json") == {"download"}


@pytest.mark.parametrize("moment", ["pad_vocab", "convert"])
def test_a_trainer_that_saves_in_mid_run_is_noticed(built, source, other, moment):
    before, log = built.digests(), built / f"models/logs/tiny/{moment}.log"
    log.unlink()
    tiny_models.edit_json(source / "config.json", rope_theta=10000.0)
    process = built.start(BASE)
    while not log.exists():
        time.sleep(0.001)
    time.sleep(0.5 * (moment == "convert"))
    replace_keeping_size_and_date(source / "model.safetensors", (other / "model.safetensors").read_bytes())
    output = process.communicate()[0]
    assert process.returncode and "model.safetensors" in output.rpartition("failed  ")[2] and "changed" in output
    assert built.digests() == before


def test_an_imatrix_of_the_same_size_and_date_is_noticed_and_a_touched_one_is_not(built):
    imatrix = write_imatrix(built)
    built.configure_model(imatrix=str(imatrix))
    built.make(FILE)
    imatrix.touch()
    assert built.stale(FILE) == set()
    content = imatrix.read_bytes()
    replace_keeping_size_and_date(imatrix, content[:-200] + bytes(4) + content[-196:])
    assert built.stale(FILE) == {"quantize"}


def test_a_text_counts_by_its_content_and_a_failed_rerun_keeps_the_old_results(built):
    text, words = built / "mine.txt", tiny_models.words().encode()
    text.write_bytes(words)
    built.configure_model(calibration_text="mine.txt", calibration_tokens=512)
    built.make(IMATRIX)
    text.rename(text := built / "moved.txt").touch()
    built.configure_model(calibration_text="moved.txt")
    assert built.ran(IMATRIX) == set()
    replace_keeping_size_and_date(text, words[::-1].replace(b" ", b"_", 1)[::-1])  # where no excerpt reaches
    assert built.ran(IMATRIX) == {"corpus"}

    before = built.dates("models/imatrix/*")
    text.write_text("Too short.")
    built.refuse(IMATRIX)
    assert built.dates("models/imatrix/*") == before
    assert built.states()[CORPUS] == "stale: changed: the text; the last attempt failed"
    assert "has only" in built.make("status")
    text.unlink()
    assert built.ran(IMATRIX) == set()


def test_a_failed_smoke_test_keeps_the_old_result_and_shows_in_status(built):
    before = built.dates("models/reports/tiny/*")
    built.configure_model(prompts=[{"chat": "Hello", "expect": "a phrase that noise never says"}])
    assert "lacks 'a phrase that noise never says'" in built.refuse()
    assert built.dates("models/reports/tiny/*") == before
    states = built.states()
    assert states[FILE] == "failed its smoke test" and states[SUMMARY] == "stale: changed: the prompts"


def test_a_private_corpus_is_never_published(built):
    (built / "mine.txt").write_text("The secret of the sauce is nutmeg. " * 200)
    built.configure_model(calibration_text="mine.txt", calibration_tokens=512, imatrix=True)
    built.make("models/publish/tiny/SHA256SUMS")
    assert not (built / "models/publish/tiny/tiny.corpus.txt").exists()
    for name in (".snakemake", "models/records"):
        shutil.rmtree(built / name)
    built.configure_model(calibration_text=None)
    built.make("models/publish/tiny/SHA256SUMS")
    assert b"nutmeg" not in (built / "models/publish/tiny/tiny.corpus.txt").read_bytes()
    assert built.make("verify", *built.path.glob("models/publish/tiny/*.gguf"), IMATRIX).count(": OK") == 3


def test_a_branch_stays_put_until_it_is_refreshed(work, hub, tiny, other):
    first = hub.push("lab/tiny", tiny)
    work.use(hub)
    work.configure(models={"tiny": {"source": "lab/tiny"}}, quants=["q8_0"])
    work.make()
    work.make("refresh")
    second = hub.push("lab/tiny", other)
    hub.requests.clear()
    assert "Nothing to be done" in work.make()
    assert not hub.requests

    work.configure_model(source="lab/tiny", revision=second)
    assert work.stale() == {"resolve_revision", *FROM_DOWNLOAD}
    work.configure_model(revision="main")
    shutil.rmtree(work / "models/hf")
    assert work.ran() == set()
    work.make("models/hf/tiny.snapshot.json")
    assert work.ran() == set() and work.json("models/hf/tiny.snapshot.json")["commit"] == first
    assert second[:12] in work.make("refresh", "tiny")
    assert work.ran() == FROM_DOWNLOAD
    assert work.json("models/gguf/tiny-q8_0.json")["source"]["commit"] == second


def test_a_rule_that_a_user_adds_runs_as_snakemake_would_run_it(built, code):
    built.use_code(code)
    with (code / "Snakefile").open("a") as file:
        file.write(
            f'rule mine:\n    input: "{SUMMARY}"\n    output: "copy.txt"\n    shell: "cp {{input}} {{output}}"\n'
        )
    assert built.ran("copy.txt") == {"mine"} and built.ran("copy.txt") == set()
    (built / "models/gguf/tiny.gguf").unlink()
    assert built.ran("copy.txt") == set()
    built.configure_model(prompts=["Something else"])
    assert built.ran("copy.txt") == {"smoke", "summarize_model", "mine"}
    assert "Something else" in (built / "copy.txt").read_text()


def test_a_record_of_a_later_format_is_not_guessed_at(built):
    path = built / "models/records/gguf/tiny.gguf.record"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "Upgrade ggufmake" in built.refuse()
