"""The beginning and the end of a run."""

import atexit
import gc
import os
import shutil
import textwrap
import threading
from pathlib import Path
from typing import Any

from ggufmake import config, console, files, job, paths, summary
from ggufmake.errors import UserError
from ggufmake.run import disk
from ggufmake.run.plan import Plan, fail
from ggufmake.run.sizing import OVERLAPPING_JOBS

NAMING_RULES = ("name_unquantized", "name_quantized", "name_adapter")
# Snakemake's command line hands back nothing, so a command that ran it finds the workflow here.
workflows: list[Any] = []


def begin(workflow: Any) -> Plan:
    """Reads the config and, before Snakemake looks at any file, takes the work folder for this run."""
    workflows.append(workflow)
    atexit.register(gc.freeze)  # a last collection of Snakemake's objects would only delay the exit
    try:
        plan = Plan(config.load(map(Path, workflow.overwrite_configfiles or ()), workflow.config_settings.config))
    except UserError as error:
        fail(error)
    if workflow.is_main_process and not workflow.output_settings.dryrun:
        take_folder()
    return plan


def take_folder() -> None:
    if os.environ.get(job.RUN_VARIABLE) == job.run_identity():
        return
    files.lock(paths.RUN_LOCK, "Waiting for another run in this folder to finish")
    os.environ[job.RUN_VARIABLE] = job.run_identity()
    with files.locked(paths.JOBS_LOCK, "Waiting for the jobs of an interrupted run to stop"):
        shutil.rmtree(paths.SCRATCH, ignore_errors=True)
        for partial in paths.ROOT.rglob(".*.partial"):
            partial.unlink()


def check_disk(plan: Plan, workflow: Any) -> None:
    overlapping = min(OVERLAPPING_JOBS, workflow.resource_settings.cores or OVERLAPPING_JOBS)
    try:
        disk.require_space(plan.config, workflow.dag.needrun_jobs(), overlapping)
    except UserError as error:
        fail(error)


def _cancel_timers() -> None:
    """Snakemake's rate limiter leaves one that holds up the exit for a second."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()


def report(plan: Plan, workflow: Any) -> None:
    """Shows the summaries that were asked for or, for a bare .gguf, the target that would make one."""
    _cancel_timers()
    for target in sorted(workflow.dag.targetjobs, key=lambda target: list(target.output)):
        if target.rule.name in ("all", "summarize_model", "summarize_file"):
            for path in target.output or target.input:
                console.say(f"\n{files.read_text(Path(path))}")
        elif (table := paths.REPORT_TEXT.format(model=target.wildcards.get("model"))) in target.output:
            console.say(f"\n{files.read_text(Path(table))}")
        elif target.rule.name == "name_published":
            console.say(f"\nBuilt {Path(target.output[0]).parent}\n")
        elif target.rule.name in NAMING_RULES:
            record, quant = files.read_json(Path(target.output.manifest)), target.wildcards.get("quant")
            pattern = paths.SUMMARY if quant is None or quant in plan.config.quants else paths.QUANT_SUMMARY
            lines = [f"\nBuilt {target.output.gguf}: {console.size(record['size'])}", *summary.describe_checks(record)]
            lines.append(f"  To inspect it and try a prompt, ask for {pattern.format(**target.wildcards)}\n")
            console.say("\n".join(lines))


def report_failures(workflow: Any) -> None:
    """Ends a failed run with what was built and what was not, which Snakemake's own report would bury."""
    _cancel_timers()
    rows = []
    for done in workflow.dag.finished_jobs:
        if done.rule.name in NAMING_RULES:
            rows.append(f"built   {done.output.gguf}")
    for failed in workflow.scheduler.failed:
        log = Path(failed.log[0]) if failed.log else None
        text = log.read_text(encoding="utf-8", errors="replace") if log and log.exists() else ""
        cause = text.rpartition(job.ERROR_PREFIX)[2].strip() if job.ERROR_PREFIX in text else "It was stopped."
        rows.append(f"failed  {' '.join([failed.rule.name, *failed.wildcards])}\n{textwrap.indent(cause, ' ' * 8)}")
    console.say("\n" + "\n".join(sorted(rows)) + "\n")
