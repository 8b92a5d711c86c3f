"""The beginning of a run."""

import atexit
import gc
import os
import shutil
from functools import partial

from ggufmake import files, paths, records
from ggufmake.driver import configuring, disk, ending, freeing, job
from ggufmake.driver.freshness import Freshness
from ggufmake.driver.plan import Plan
from ggufmake.driver.sizing import DOWNLOADS_AT_ONCE, overlapping_jobs
from ggufmake.driver.snakemake_internals import Workflow
from ggufmake.errors import UserError, ending_the_run

# Snakemake's command line hands back nothing, so a command that ran it finds the workflow here.
workflows: list[Workflow] = []


@ending_the_run()
def begin(workflow: Workflow) -> Plan:
    """Reads the config and, before Snakemake looks at any file, takes the work folder for this run."""
    if workflow.is_module:
        _join_as_module(workflow)
    workflows.append(workflow)
    atexit.register(gc.freeze)  # a last collection of Snakemake's objects would only delay the exit
    if workflow.may_write:
        take_folder()
    if workflow.is_module:
        settings = configuring.of_module(workflow.module_config, workflow.is_cluster_job)
    else:
        settings = configuring.load(workflow.config_files, workflow.config_overrides, workflow.is_cluster_job)
    if workflow.may_write:
        settings.remember_tree()
    workflow.limit("downloads", DOWNLOADS_AT_ONCE)
    workflow.decide_by_content(
        planned=ending_the_run()(Freshness.refuse_what_cannot_run),
        starting=partial(_check_disk, settings, workflow),
        went_on=partial(freeing.free_what_has_served, settings),
    )
    workflow.at_the_end(partial(ending.close, settings, workflow))
    return Plan(settings, workflow.forces_targets, workflow.is_cluster_job)


def _join_as_module(workflow: Workflow) -> None:
    """Each `use rule` statement reads the Snakefile again."""
    root = workflow.models_folder
    for earlier in filter(workflow.is_same_run, workflows):
        if (earlier.models_folder, earlier.module_config) != (root, workflow.module_config):
            raise UserError("A workflow can hold only one ggufmake module.", "List all the models in its config.")
    if "{" in str(root):
        raise UserError(f"The module's prefix has a wildcard: {root.parent}.", "Name each model in its config instead.")
    paths.move_root(root)
    workflow.prefix_only_once()
    workflow.share_globals()


def take_folder() -> None:
    if os.environ.get(job.RUN_VARIABLE) == job.run_identity():
        return
    files.lock(paths.RUN_LOCK, "Waiting for another run in this folder to finish")
    os.environ[job.RUN_VARIABLE] = job.run_identity()
    with files.locked(paths.JOBS_LOCK, "Waiting for the jobs of an interrupted run to stop"):
        for folder in (paths.SCRATCH, paths.TICKETS):
            shutil.rmtree(folder, ignore_errors=True)
        for leftover in paths.ROOT.rglob(files.PARTIAL):
            leftover.unlink()
        records.finish_interrupted()


@ending_the_run()
def _check_disk(settings: configuring.RunConfig, workflow: Workflow, freshness: Freshness) -> None:
    disk.require_space(settings, list(freshness.pending), overlapping_jobs(workflow))
