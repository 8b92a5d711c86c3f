"""`snakemake --logger ggufmake`: a line for each step, in place of Snakemake's own account.

Snakemake finds a logger by the name of its package, and imports it on every start. So ggufmake is imported late.
"""

import logging
from pathlib import Path
from typing import Any

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

JOB_RUNNER = "ggufmake.driver.job"
# Snakemake's words on a failed job, of which the run's ending gives the cause.
AFTERMATH = (
    JOB_RUNNER,
    "Exiting because a job execution failed",
    "At least one job did not complete successfully",
)
PRELIMINARIES = ("Assuming unrestricted", "Building DAG")
ON_REQUEST = (LogEvent.SHELLCMD, LogEvent.DEBUG_DAG)
CACHED_RULES = ("fetch_llama_cpp", "build_llama_cpp")


class LogHandler(LogHandlerBase):
    """With --verbose it stands aside."""

    writes_to_file = needs_rulegraph = has_formatter = False
    has_filter = True

    @property
    def writes_to_stream(self) -> bool:
        return not self.common_settings.verbose

    def __post_init__(self) -> None:
        from ggufmake.driver.display import Display

        self._display = Display(has_colour=not self.common_settings.nocolor)
        self._is_quiet = any(level.name != "HOST" for level in self.common_settings.quiet or ())
        self._is_executing = self._has_named_the_cache = False

    def emit(self, record: Any) -> None:
        if not self.writes_to_stream:
            return
        event = getattr(record, "event", None)
        self._is_executing |= event == LogEvent.WORKFLOW_STARTED
        if event == LogEvent.JOB_INFO:
            self._start(record)
        elif event == LogEvent.JOB_FINISHED:
            self._finish(record.job_id)
        elif event == LogEvent.JOB_ERROR:
            self._fail(record)
        elif self._is_news(record, event):
            self._pass_on(record)

    def close(self) -> None:
        self._display.close()
        super().close()

    def _start(self, record: Any) -> None:
        from ggufmake.driver.step import Step

        only_gathers = not record.output and not record.shellcmd
        if not self.common_settings.dryrun and not only_gathers:
            title = " ".join([record.rule_name, *(record.wildcards or {}).values()])
            self._display.start(record.jobid, title, Step.channel(record.log[0]) if record.log else None)

    def _finish(self, job: int) -> None:
        from ggufmake import console

        if not (step := self._display.end(job)) or self._is_quiet:
            return
        if not step.title.startswith(CACHED_RULES) or step.has_spoken:
            self._display.note("done", step.title, console.duration(step.age))
        elif step.title.startswith("build_llama_cpp") and not self._has_named_the_cache:
            self._has_named_the_cache = True  # one line stands for all the parts
            self._display.note("done", "build_llama_cpp", "found in the cache")

    def _fail(self, record: Any) -> None:
        from ggufmake import console
        from ggufmake.driver import job

        is_ours = JOB_RUNNER in (record.shellcmd or "")
        if step := self._display.end(record.jobid):
            # The first sentence of a cluster's message says whether it was out of memory or of time.
            detail = " ".join((record.rule_msg or "").split()).partition(". ")[0]
            was_stopped = is_ours and not detail and job.cause_in(Path(record.log[0])) == job.WAS_STOPPED
            self._display.note("stopped" if was_stopped else "failed", step.title, detail or console.duration(step.age))
        if not is_ours:
            self._pass_on(record)

    def _is_news(self, record: logging.LogRecord, event: LogEvent | None) -> bool:
        text = record.getMessage()
        if event in ON_REQUEST:
            return self.common_settings.printshellcmds if event == LogEvent.SHELLCMD else self.common_settings.debug_dag
        if record.levelno >= logging.WARNING:
            return not any(words in text for words in AFTERMATH)
        if record.levelno < logging.INFO or self._is_quiet or text.startswith(PRELIMINARIES):
            return False
        # Without a run, as with --list-rules, Snakemake's lines are the answer.
        return not self._is_executing or text.startswith("Creating conda environment")

    def _pass_on(self, record: logging.LogRecord) -> None:
        from ggufmake import console

        if text := self.format(record):
            console.say(text)
