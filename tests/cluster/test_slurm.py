"""One batch on a real Slurm. Run it with `make test-cluster`."""

import re
import subprocess
import time

import numpy as np
from safetensors.numpy import load_file, save_file

import shrunken
import tiny_models
from workfolder import WorkFolder

QUANTS = ["q4_k_m", "q5_k_m", "q8_0"]
BROKEN_TENSOR = "model.layers.0.mlp.up_proj.weight"
# Python runs this as it starts. It makes one job need more memory than its first attempt gets. Slurm adds up the
# memory of a job's processes, so the ballast comes only after the job has forked, or it would count twice.
GLUTTON = """
import os, sys, time
def gorge():
    ballast = b"x" * 1_800_000_000
    time.sleep(4)
if "quantize.quantize:run" in sys.orig_argv and sys.orig_argv[-1].endswith("first-q8_0.gguf"):
    os.register_at_fork(after_in_child=gorge)
"""


def slurm_jobs():
    """Each job's id, state, memory, and the comment in which Snakemake names its rule and wildcards."""
    listing = subprocess.check_output(["squeue", "--noheader", "--states=all", "--format=%i %T %m %k"], text=True)
    return sorted((line.split() for line in listing.splitlines()), key=lambda job: int(job[0]))


def cancel_once(process, comment):
    while process.poll() is None:
        for number, state, _, name in slurm_jobs():
            if state == "RUNNING" and re.search(comment, name):
                subprocess.run(["scancel", number], check=True)
                return
        time.sleep(0.2)


def test_a_batch_survives_a_broken_model_a_cancelled_job_and_too_little_memory(work, hub, tiny, tmp_path):
    broken = tiny_models.llama(tmp_path / "broken", seed=2)
    weights = load_file(broken / "model.safetensors")
    weights[BROKEN_TENSOR][0, 0] = np.nan
    save_file(weights, broken / "model.safetensors")
    hub.push("lab/first", tiny)
    hub.push("lab/second", tiny_models.calm2_twin(tmp_path / "second"))
    local = WorkFolder(tmp_path / "local")
    for folder in (local, work):
        folder.use(hub)
        folder.configure(models={"first": "lab/first", "second": "lab/second", "broken": str(broken)}, quants=QUANTS)
    local.refuse()

    (tmp_path / "sitecustomize.py").write_text(GLUTTON)
    work.env["PYTHONPATH"] = str(tmp_path)
    with (tmp_path / "console.txt").open("w") as console:
        process = work.start("--workflow-profile", "slurm", stdout=console)
        cancel_once(process, "convert.*second")
        status = process.wait()
    output = (tmp_path / "console.txt").read_text()

    assert len(local.digests()) == 8 and work.digests() == local.digests(), output
    table = output[output.rindex("\n\nbuilt ") :]
    assert status == 1 and table.count("built ") == 8
    assert re.findall(r"(.*) failed\. Its log", table) == ["convert broken"] and BROKEN_TENSOR in table
    assert all((work / f"models/reports/{model}/summary.txt").exists() for model in ("first", "second"))

    jobs = slurm_jobs()
    assert {re.match("rule_([a-z]+)", name)[1] for *_, name in jobs} == {"convert", "quantize", "smoke"}
    assert [state for _, state, _, name in jobs if re.search("convert.*second", name)] == ["CANCELLED", "COMPLETED"]
    starved, fed = (job for job in jobs if re.search("quantize.*first.*q8_0", job[3]))
    assert (starved[2], fed[2], fed[1]) == ("1501M", "3002M", "COMPLETED") and starved[1] != "COMPLETED"


def test_a_projector_is_made_and_tried_on_the_cluster(work, hub, tmp_path):
    shrunken.save(tmp_path / "eye", "Idefics3ForConditionalGeneration")
    hub.push("lab/eye", tmp_path / "eye")
    work.use(hub)
    work.configure(models={"eye": "lab/eye"}, quants=["q8_0"])
    output = work.make("--workflow-profile", "slurm")
    assert "passed: tensors, vision" in output and "[a yellow sun over green grass]" in output
