"""All that ggufmake knows of Snakemake beyond its Snakefile language. pyproject.toml pins the versions that it fits.

Snakemake builds the graph from the rules, and schedules it. We take two things from it: the choice of which jobs
run, which it makes by dates and by notes in .snakemake, and the deleting of a job's outputs before and after a failure.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Any

from ggufmake import console
from ggufmake.driver.freshness import Freshness, Need, Verdict
from ggufmake.driver.step import ORIGINS, Param, Step
from ggufmake.errors import ending_the_run
from ggufmake.revisions import REVISIONS


def _is_ours(job: Any) -> bool:
    """Any other rule, such as `all` or one that a user has added, is left to Snakemake."""
    return job.rule.name in REVISIONS


@cache
def _step(job: Any) -> Step:
    params = {
        name: value if isinstance(value, Param) else Param(str(value), value) for name, value in job.params.items()
    }
    named = {name: value if isinstance(value, list) else [value] for name, value in job.input.items()}
    return Step(
        rule=job.rule.name,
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


def _override(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with a function that gets Snakemake's own as its first argument."""
    original = getattr(owner, name)
    original = getattr(original, "snakemakes_own", original)

    def install(replacement: Callable[..., Any]) -> None:
        method: Any = wraps(original)(lambda *arguments, **options: replacement(original, *arguments, **options))
        method.snakemakes_own = original
        setattr(owner, name, method)

    return install


def _protect_outputs() -> None:
    """Our jobs write in scratch space, and replace an output only with its checked successor."""
    from snakemake.dag import DAG
    from snakemake.jobs import Job

    @_override(Job, "remove_existing_output")
    async def before_a_job(original: Any, job: Any) -> None:
        if not _is_ours(job):
            return await original(job)
        Path(job.log[0]).unlink(missing_ok=True)
        return _step(job).hand_to_job()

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
    from snakemake.logging import ColorizingTextHandler

    @_override(ColorizingTextHandler, "emit")
    def emit(original: Any, handler: Any, record: Any) -> None:
        try:
            original(handler, record)
        except BrokenPipeError:
            console.silence(handler.stream)


def _explain_with(reasons: dict[int, str]) -> None:
    from snakemake.jobs import Reason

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
        self._workflow = workflow
        self._reasons: dict[int, str] = {}
        self._others: set[Any] = set()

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
        return self._workflow.resource_settings.cores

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
    def finished(self) -> list[Step]:
        return _steps(self._workflow.dag.finished_jobs)

    @property
    def failed(self) -> list[Step]:
        return _steps(self._workflow.scheduler.failed)

    def decide_by_content(self, planned: Callable[[Freshness], None]) -> None:
        """`planned` is called once the first plan stands, before any job starts."""
        from snakemake.dag import DAG

        _protect_outputs()
        _outlive_the_reader()
        if self.is_cluster_job:
            return
        _explain_with(self._reasons)

        @_override(DAG, "update_needrun")
        async def plan(original: Any, dag: Any, **options: Any) -> None:
            if any(not _is_ours(job) and not job.is_norun for job in dag.jobs):
                await original(dag, **options)
                self._others = {job for job in dag.needrun_jobs() if not _is_ours(job) and not dag.reason(job).derived}
            with ending_the_run():
                self.freshness = self._judge(dag)
            self._schedule(dag, self.freshness)
            planned(self.freshness)

        @_override(DAG, "finish")
        async def plan_again(original: Any, dag: Any, job: Any, **options: Any) -> None:
            await original(dag, job, **options)
            if self.freshness and self.may_write and not self._workflow.touch:
                for step in _steps(job if job.is_group() else [job]):
                    self.freshness.finish(step)
                self._schedule(dag, self.freshness)
                dag.update_priority()
                dag.update_ready()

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
                verdict = freshness.pending.get(_step(job))
            else:
                is_due = job in self._others or awaited or dag.needrun(job)
                verdict = Verdict(Need.RUN, "") if is_due else None
            dag._ready_jobs.discard(job)
            if verdict:
                dag._needrun.add(job)
                dag._n_until_ready[job] = awaited
                condition = "if its inputs come out differently, as " if verdict.need is Need.WAIT else ""
                self._reasons[id(dag.reason(job))] = condition + verdict.reason
            else:
                dag._needrun.discard(job)
        dag._len = len(dag._finished | dag._needrun)


def _steps(jobs: Iterable[Any]) -> list[Step]:
    return [_step(job) for job in jobs if _is_ours(job)]


def cancel_timers() -> None:
    """Snakemake's rate limiter leaves one that holds up the exit for a second."""
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.cancel()


def main(arguments: list[str]) -> None:
    """Snakemake's command line, in this process, which then exits."""
    from snakemake import cli

    cli.main(arguments)
