"""The beginning and the end of a run."""

import atexit
import gc
import os
import shutil
import textwrap
from pathlib import Path

from ggufmake import console, files, paths, records
from ggufmake.driver import configuring, disk, job
from ggufmake.driver.freshness import Freshness
from ggufmake.driver.plan import Plan
from ggufmake.driver.sizing import OVERLAPPING_JOBS
from ggufmake.driver.snakemake_internals import Workflow, cancel_timers
from ggufmake.errors import ending_the_run
from ggufmake.revisions import EDITIONS
from ggufmake.stages import summary

# Snakemake's command line hands back nothing, so a command that ran it finds the workflow here.
workflows: list[Workflow] = []


@ending_the_run()
def begin(workflow: Workflow) -> Plan:
    """Reads the config and, before Snakemake looks at any file, takes the work folder for this run."""
    workflows.append(workflow)
    atexit.register(gc.freeze)  # a last collection of Snakemake's objects would only delay the exit
    if workflow.may_write:
        take_folder()
    workflow.decide_by_content(ending_the_run()(Freshness.refuse_what_cannot_run))
    settings = configuring.load(workflow.config_files, workflow.config_overrides, workflow.is_cluster_job)
    if workflow.may_write:
        settings.remember_tree()
    return Plan(settings, workflow.forces_targets)


def take_folder() -> None:
    if os.environ.get(job.RUN_VARIABLE) == job.run_identity():
        return
    files.lock(paths.RUN_LOCK, "Waiting for another run in this folder to finish")
    os.environ[job.RUN_VARIABLE] = job.run_identity()
    with files.locked(paths.JOBS_LOCK, "Waiting for the jobs of an interrupted run to stop"):
        for folder in (paths.SCRATCH, paths.TICKETS):
            shutil.rmtree(folder, ignore_errors=True)
        for partial in paths.ROOT.rglob(files.PARTIAL):
            partial.unlink()
        records.finish_interrupted()


@ending_the_run()
def check_disk(plan: Plan, workflow: Workflow) -> None:
    if workflow.freshness:
        overlapping = min(OVERLAPPING_JOBS, workflow.cores or OVERLAPPING_JOBS)
        disk.require_space(plan.config, list(workflow.freshness.pending), overlapping)


def report(plan: Plan, workflow: Workflow) -> None:
    """Shows the summaries that were asked for or, for a bare .gguf, the target that would make one."""
    cancel_timers()
    for target in sorted(workflow.targets, key=lambda target: target.files):
        if target.rule in ("all", "summarize_model", "summarize_file", "report"):
            for path in (path for path in target.files if path.endswith(".txt")):
                console.say(f"\n{files.read_text(Path(path))}")
        elif target.rule == "publish":
            console.say(f"\nBuilt {Path(target.files[0]).parent}\n")
        elif target.rule in EDITIONS:
            (gguf, manifest), quant = target.files, target.wildcards.get("quant")
            record = files.read_json(Path(manifest))
            pattern = paths.SUMMARY if quant is None or quant in plan.config.quants else paths.QUANT_SUMMARY
            lines = [f"\nBuilt {gguf}: {console.size(record['size'])}", *summary.describe_checks(record)]
            lines.append(f"  To inspect it and try a prompt, ask for {pattern.format(**target.wildcards)}\n")
            console.say("\n".join(lines))


def report_failures(workflow: Workflow) -> None:
    """Ends a failed run with what was built and what was not, which Snakemake's own report would bury."""
    cancel_timers()
    rows = [f"built   {step.outputs[0]}" for step in workflow.finished if step.manifest]
    for step in workflow.failed:
        cause = textwrap.indent(job.cause_in(Path(step.log)), " " * 8)
        rows.append(f"failed  {step.title}\n{cause}")
    console.say("\n" + "\n".join(sorted(rows)) + "\n")
