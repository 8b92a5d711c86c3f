import shutil
import sys
from pathlib import Path

import tiny_models
from ggufmake import config, files, paths

SNAKEMAKE = (Path(sys.executable).with_name("snakemake"),)


def test_the_calm2_command_works_verbatim_with_the_shipped_config(work, hub, tmp_path):
    shipped = config.read(config.SHIPPED)["models"]["calm2-7b-chat"]
    hub.push(shipped["source"], tiny_models.calm2_twin(tmp_path / "twin"), shipped["revision"])
    work.use(hub)
    for name in ("rules", "profiles"):
        shutil.copytree(paths.WORKFLOW / name, work / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(paths.WORKFLOW / name, work / name)

    output = work.make("-j4", "models/gguf/calm2-7b-chat-q5_k_m.gguf", program=SNAKEMAKE)
    record = work.json("models/gguf/calm2-7b-chat-q5_k_m.json")
    assert record["sha256"] == files.sha256(work / "models/gguf/calm2-7b-chat-q5_k_m.gguf")
    assert record["source"]["commit"] == shipped["revision"]
    assert {check["result"] for check in record["checks"].values()} == {"passed"}
    assert work.json("models/gguf/calm2-7b-chat.json")["type"] == "bf16"
    assert "models/reports/calm2-7b-chat/summary.txt" in output

    output = work.make("-j4", "models/reports/calm2-7b-chat/summary.txt", program=SNAKEMAKE)
    (reply,) = work.json("models/reports/calm2-7b-chat/q5_k_m.smoke.json")["replies"]
    assert reply["prompt"] == "USER: AIによって私達の暮らしはどのように変わりますか？\nASSISTANT: "
    assert reply["tokens"] == 500 and reply["tokens_per_second"] > 0
    assert "bits per weight" in output


def test_a_bare_run_leaves_calm2_alone(work):
    output = work.make("--dry-run")
    assert "SmolLM2-135M-Instruct-q5_k_m.gguf" in output and "calm2-7b" not in output
