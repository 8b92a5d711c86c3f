import shutil
import sys
from pathlib import Path

import pytest

import ggufmake
from ggufmake import files

SNAKEMAKE = (Path(sys.executable).with_name("snakemake"), "-c2", "--logger", "ggufmake")
OUTER = """
import ggufmake

rule all:
    input: "size.txt"

module gguf:
    snakefile: ggufmake.SNAKEFILE
    config: {{"models": {{"mine": {source!r}}}, "small_disk": True, "samples": "not ours"}}
    prefix: "./results/a b/"

use rule * from gguf as gguf_*

rule download:
    input: "results/a b/models/gguf/mine-q8_0.gguf"
    output: "size.txt"
    shell: "wc -c < {{input:q}} > {{output}}"
"""


def test_the_workflow_is_a_module_with_its_own_config_and_prefix(work, tiny):
    (work / "config.yaml").write_text("belongs: to the outer workflow")
    (work / "Snakefile").write_text(OUTER.format(source=str(tiny)))
    work.make(program=SNAKEMAKE)
    made = work / "results/a b/models/gguf"
    assert int((work / "size.txt").read_text()) == (made / "mine-q8_0.gguf").stat().st_size
    assert not (work / "models").exists() and not (made / "mine.gguf").exists()
    (made / "mine-q8_0.gguf").touch()
    (work / "size.txt").touch()
    assert "Nothing to be done" in work.make(program=SNAKEMAKE)

    broken = shutil.copytree(tiny, work / "broken")
    (broken / "config.json").unlink()
    (work / "Snakefile").write_text(OUTER.format(source="broken"))
    assert work.refuse(program=SNAKEMAKE).endswith("Give the folder that holds config.json and the weights.\n")


def test_python_gets_paths_and_typed_results_or_the_cause(built, tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    result = ggufmake.quantize("tiny", "Q4_K_M", folder=built.path, quiet=True)
    (file,) = result.files
    assert result.paths == [built / "models/gguf/tiny-q4_k_m.gguf"] and files.sha256(Path(file)) == file.sha256
    assert (file.type, file.checks["logits"]["result"], len(file.replies)) == ("q4_k_m", "passed", 1)
    verdict = ggufmake.check(file, quiet=True)
    assert verdict["passed"] and verdict["checks"]["token_ids"]["result"] == "passed"
    with pytest.raises(ggufmake.UserError, match=r"^There is no type q4km.\nDid you mean q4_k_m\?$"):
        ggufmake.quantize(tiny, ["q4km"], folder=built.path, quiet=True)
