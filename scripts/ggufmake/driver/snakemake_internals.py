"""All that ggufmake knows of Snakemake beyond its Snakefile language. pyproject.toml pins the versions that it fits.

Snakemake builds the graph from the rules, and schedules it. We take two things from it: the choice of which jobs
run, which it makes by dates and by notes in .snakemake, and the deleting of a job's outputs before and after a failure.
"""

import io
import re
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

lazy from snakemake.api import SnakemakeApi
lazy from snakemake.dag import DAG
lazy from snakemake.jobs import Job, Reason
lazy from snakemake.logging import ColorizingTextHandler
lazy from snakemake.scheduling.job_scheduler import JobScheduler

from ggufmake import console, imports, paths
from ggufmake.driver import ordering
from ggufmake.driver.freshness import CONDITION, Freshness, Need, Verdict
from ggufmake.driver.step import ORIGINS, Param, Step
from ggufmake.errors import ending_the_run
from ggufmake.revisions import REVISIONS

Hook = Callable[[Freshness], None]

# Our name for each rule, by the one that Snakemake knows: a workflow that uses ours as a module may rename them.
_our_names: dict[str, str] = {}


def _is_ours(job: Any) -> bool:
    """Any other rule, such as `all` or one that a user has added, is left to Snakemake."""
    return job.rule.name in _our_names and "{JOB}" in (job.rule.shellcmd or "")


def _is_displayed(workflow: Any) -> bool:
    manager = workflow.logger_manager
    handlers = dict(zip(manager.settings.log_handler_settings, manager.plugin_handlers, strict=False))
    return "ggufmake" in handlers and handlers["ggufmake"].writes_to_stream


@cache
def _step(job: Any) -> Step:
    params = {
        name: value if isinstance(value, Param) else Param(str(value), value) for name, value in job.params.items()
    }
    named = {name: value if isinstance(value, list) else [value] for name, value in job.input.items()}
    return Step(
        rule=_our_names[job.rule.name],
        wildcards=dict(job.wildcards_dict or {}),
        outputs=[str(path) for path in job.output],
        inputs=list(dict.fromkeys(str(path) for path in job.input if not path.is_ancient)),
        means=[str(path) for path in job.input if path.is_ancient],
        origins={name: str(named[name][0]) for name in ORIGINS if named.get(name) and "manifest" in job.output.keys()},  # noqa: SIM118
        arguments={name: param.argument for name, param in params.items()},
        settings={name: param.value for name, param in params.items() if param.value is not None},
        watched={name: param.watches for name, param in params.items() if param.watches},
        log=str(job.log[0]),
    )


def _without_pruned_inputs(declared: Any, step: Step) -> Any:
    """Snakemake would wait for the projector of a model that has none."""
    kept, real = type(declared)(), {*step.inputs, *step.means}
    for name, value in declared._allitems():
        start = len(kept)
        kept.extend(path for path in (value if isinstance(value, list) else [value]) if path in real)
        if name:
            kept._set_name(name, start, end=len(kept) if isinstance(value, list) else None)
    return kept


def _override(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with a function that gets Snakemake's own as its first argument."""
    original = getattr(owner, name)
    original = getattr(original, "snakemakes_own", original)

    def install(replacement: Callable[..., Any]) -> None:
        method: Any = wraps(original)(lambda *arguments, **options: replacement(original, *arguments, **options))
        method.snakemakes_own = original
        setattr(owner, name, method)

    return install


def _protect_outputs(starting: Callable[[Step], None]) -> None:
    """Our jobs write in scratch space, and replace an output only with its checked successor."""

    @_override(Job, "remove_existing_output")
    async def before_a_job(original: Any, job: Any) -> None:
        if not _is_ours(job):
            return await original(job)
        Path(job.log[0]).unlink(missing_ok=True)
        starting(_step(job))
        return _step(job).hand_to_job(_is_displayed(job.dag.workflow))

    @_override(Job, "cleanup")
    async def after_a_failure(original: Any, job: Any, *arguments: Any) -> None:
        if not _is_ours(job):
            await original(job, *arguments)

    @_override(DAG, "check_and_touch_output")
    async def after_a_success(original: Any, dag: Any, job: Any, **options: Any) -> None:
        untouched = {"no_touch": True, "check_output_mtime": False} if _is_ours(job) else {}
        await original(dag, job, **options | untouched)

    @_override(DAG, "incomplete_files")
    async def after_a_kill(original: Any, dag: Any) -> list[str]:
        ours = {path for job in dag.jobs if _is_ours(job) for path in job.output}
        return [path for path in await original(dag) if path not in ours]


def _outlive_the_reader() -> None:
    """Snakemake lets a broken pipe escape from any line that it logs, which leaves its scheduler waiting for ever."""

    @_override(ColorizingTextHandler, "emit")
    def emit(original: Any, handler: Any, record: Any) -> None:
        try:
            original(handler, record)
        except BrokenPipeError:
            console.silence(handler.stream)


def _explain_with(reasons: dict[int, str]) -> None:
    @_override(Reason, "__str__")
    def text(original: Any, reason: Any) -> str:
        return reasons.get(id(reason)) or str(original(reason))


@dataclass(frozen=True)
class Target:
    """A job that was asked for by name. One of another rule than ours stands for its inputs."""

    rule: str
    wildcards: dict[str, str]
    files: list[str]


class Workflow:
    """One run of Snakemake."""

    def __init__(self, workflow: Any) -> None:
        self.freshness: Freshness | None = None
        self.was_interrupted = False
        self._workflow = workflow
        self._reasons: dict[int, str] = {}
        self._others: set[Any] = set()
        self._declared_inputs: dict[Any, Any] = {}
        self._modifier = workflow.modifier
        _our_names.update({self._modifier.modify_rulename(name): name for name in REVISIONS})

    def is_same_run(self, other: Workflow) -> bool:
        return self._workflow is other._workflow

    @property
    def is_module(self) -> bool:
        return not self._modifier.is_main_snakefile()

    @property
    def module_config(self) -> dict[str, Any]:
        return dict(self._modifier.globals["config"])

    @property
    def models_folder(self) -> Path:
        """Where a module's `prefix` or `replace_prefix` puts models/."""
        return Path(self._modifier.path_modifier.replace_prefix("models/file")).parent

    def share_globals(self) -> None:
        """Snakemake would look for the variables of a module's shell commands in the outer workflow."""

        @_override(Job, "format_wildcards")
        def with_ours(original: Any, job: Any, text: str, **variables: Any) -> Any:
            ours, built_in = job.rule.module_globals if _is_ours(job) else {}, self._workflow.vanilla_globals
            return original(job, text, **{name: ours[name] for name in ours.keys() - built_in.keys()} | variables)

    def prefix_only_once(self) -> None:
        """The patterns in paths.py have the prefix already."""
        modifier = self._modifier.path_modifier
        original = partial(type(modifier).replace_prefix, modifier)

        def replace_prefix(path: Any, property: str | None = None) -> Any:
            return path if isinstance(path, str) and path.startswith(f"{paths.ROOT}/") else original(path, property)

        modifier.replace_prefix = replace_prefix

    @property
    def config_files(self) -> list[Path]:
        return [Path(path) for path in self._workflow.overwrite_configfiles or ()]

    @property
    def config_overrides(self) -> dict[str, Any]:
        return dict(self._workflow.config_settings.config)

    @property
    def is_cluster_job(self) -> bool:
        """Whether this is the copy of Snakemake that a cluster starts around each job."""
        return not self._workflow.is_main_process

    @property
    def may_write(self) -> bool:
        return not self.is_cluster_job and not self._workflow.output_settings.dryrun

    @property
    def is_dry_run(self) -> bool:
        return bool(self._workflow.output_settings.dryrun)

    @property
    def is_displayed(self) -> bool:
        return _is_displayed(self._workflow)

    @property
    def is_silent(self) -> bool:
        """Whether `--quiet all` was given."""
        return any(level.name == "ALL" for level in self._workflow.output_settings.quiet or ())

    @property
    def has_moved(self) -> bool:
        """Whether it works in another folder than the one that it was started in."""
        return bool(self._workflow.overwrite_workdir)

    @property
    def forces_targets(self) -> bool:
        return bool(self._workflow.dag_settings and self._workflow.dag_settings.forcetargets)

    @property
    def uses_conda(self) -> bool:
        return any(method.name.lower() == "conda" for method in self._workflow.deployment_settings.deployment_method)

    @property
    def on_cluster(self) -> bool:
        return bool(self._workflow.non_local_exec or self._workflow.remote_exec)

    @property
    def cores(self) -> int | None:
        """A dry run is given one, unless --cores says otherwise. A real run would take those of -j."""
        settings = self._workflow.resource_settings
        return settings.nodes or 1 if self.is_dry_run and settings.cores == 1 else settings.cores

    @property
    def local_cores(self) -> int:
        return self._workflow.resource_settings.local_cores or 1

    @property
    def targets(self) -> list[Target]:
        return [
            Target(job.rule.name, dict(job.wildcards_dict or {}), [str(path) for path in job.output or job.input])
            for job in self._workflow.dag.targetjobs
        ]

    @property
    def target_files(self) -> list[str]:
        return sorted(map(str, self._workflow.dag.targetfiles))

    @property
    def finished(self) -> list[Step]:
        return _steps(self._workflow.dag.finished_jobs)

    @property
    def failed(self) -> list[Step]:
        return _steps(self._workflow.scheduler.failed) if self._workflow.scheduler else []

    @property
    def other_jobs(self) -> dict[str, str]:
        """Those of rules that are not ours which ran or would run, each with its reason."""
        dag = self._workflow.dag
        jobs = (job for job in dag.needrun_jobs(exclude_finished=False) if not _is_ours(job) and not job.is_norun)
        return {" ".join([job.rule.name, *(job.wildcards_dict or {}).values()]): str(dag.reason(job)) for job in jobs}

    def limit(self, resource: str, amount: int) -> None:
        """Unless --resources has set it."""
        if resource not in self._workflow.global_resources:
            self._workflow.register_resource(resource, amount)

    def at_the_end(self, ending: Callable[[bool], None]) -> None:
        """Calls it after Snakemake's last line, with whether the run went well.

        `onsuccess` and `onerror` come earlier, and not at all in a module, a dry run or a run with nothing to do.
        """
        outcomes: list[bool] = []

        @_override(type(self._workflow), "execute")
        def execute(original: Any, *arguments: Any, **options: Any) -> Any:
            try:
                result = original(*arguments, **options)
            except Exception:
                outcomes.append(False)
                raise
            outcomes.append(True)
            return result

        @_override(SnakemakeApi, "_cleanup")
        def clean_up(original: Any, api: Any) -> None:
            api.logger_manager.stop()
            _cancel_timers()
            try:
                if outcomes and self.freshness:
                    ending(outcomes.pop())
            finally:
                original(api)

    def decide_by_content(self, planned: Hook, starting: Hook, went_on: Hook) -> None:
        """The hooks are called once the plan stands, before the first job of a real run, and after each job."""
        _protect_outputs(self._starting)
        _outlive_the_reader()
        if self.is_cluster_job:
            return
        _explain_with(self._reasons)

        @_override(DAG, "update_needrun")
        async def plan(original: Any, dag: Any, **options: Any) -> None:
            if any(not _is_ours(job) and not job.is_norun for job in dag.jobs):
                # If it thought that one of ours had to run, it would not look at the jobs after it.
                allowed = dag.rules_allowed_for_needrun or {job.rule.name for job in dag.jobs}
                dag.rules_allowed_for_needrun = {*allowed} - _our_names.keys()
                await original(dag, **options)
                self._others = {job for job in dag.needrun_jobs() if not _is_ours(job) and not dag.reason(job).derived}
                dag._needrun &= self._others  # the rest follow from ours, of which Snakemake is no judge
            with ending_the_run():
                self.freshness = self._judge(dag)
            self._schedule(dag, self.freshness)
            planned(self.freshness)

        @_override(JobScheduler, "schedule")
        def start(original: Any, scheduler: Any) -> Any:
            if self.freshness and self.may_write and not self._workflow.touch:
                starting(self.freshness)
            went_well = original(scheduler)
            self.was_interrupted = bool(scheduler._user_kill or scheduler.running) and not went_well
            return went_well

        @_override(DAG, "finish")
        async def plan_again(original: Any, dag: Any, job: Any, **options: Any) -> None:
            await original(dag, job, **options)
            if self.freshness and self.may_write and not self._workflow.touch:
                for step in _steps(job if job.is_group() else [job]):
                    self.freshness.finish(step)
                went_on(self.freshness)
                self._schedule(dag, self.freshness)
                dag.update_priority()
                dag.update_ready()

    def _starting(self, step: Step) -> None:
        if self.freshness and self.may_write and not self.on_cluster:
            ordering.place_orders(step, self.freshness)

    def _judge(self, dag: Any) -> Freshness:
        self._jobs = [job for level in dag.toposorted() for job in level]
        steps, asked = _steps(self._jobs), set[str]()
        for job in self._jobs:
            if job in dag.targetjobs or not _is_ours(job):
                asked.update(map(str, job.output if _is_ours(job) else job.input))
        asked &= {path for step in steps for path in step.outputs}
        forced = [job for job in self._jobs if job.rule in dag.forcerules or not dag.forcefiles.isdisjoint(job.output)]
        return Freshness(steps, asked, _steps(forced), self.may_write)

    def _schedule(self, dag: Any, freshness: Freshness) -> None:
        """Tells Snakemake which jobs are left, and which of them can start."""
        for job in self._jobs:
            if job not in dag.jobs or dag.finished(job) or dag.is_running(job):
                continue
            awaited = sum(not dag.noneedrun_finished(earlier) for earlier in dag.dependencies[job])
            if _is_ours(job):
                if verdict := freshness.pending.get(_step(job)):
                    job.input = _without_pruned_inputs(self._declared_inputs.setdefault(job, job.input), _step(job))
            else:
                is_due = job in self._others or awaited or dag.needrun(job)
                verdict = Verdict(Need.RUN, "") if is_due else None
            dag._ready_jobs.discard(job)
            if verdict:
                dag._needrun.add(job)
                dag._n_until_ready[job] = awaited
                self._reasons[id(dag.reason(job))] = CONDITION * (verdict.need is Need.WAIT) + verdict.reason
            else:
                dag._needrun.discard(job)
        dag._len = len(dag._finished | dag._needrun)


def _steps(jobs: Iterable[Any]) -> list[Step]:
    return [_step(job) for job in jobs if _is_ours(job)]


def _cancel_timers() -> None:
    """Snakemake's rate limiter leaves one that holds up the exit for a second."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()


def main(arguments: list[str]) -> None:
    """Snakemake's command line, in this process, which then exits."""
    cli = imports.without_collecting("snakemake.cli")

    @_override(cli, "parse_args")
    def briefly(original: Any, words: list[str]) -> Any:
        """Before any logger is there, it names our profile, and it puts pages of usage before a mistake."""
        try:
            with redirect_stderr(io.StringIO()) as said:
                return original(words)
        finally:
            sys.stderr.write(
                re.sub(r"(?m)^(Using workflow specific profile |usage: ).*\n( .*\n)*", "", said.getvalue())
            )

    cli.main(arguments)
