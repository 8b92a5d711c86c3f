"""A run's last words: its summary or the cause of its failure, and on standard output the files that were asked for."""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ggufmake import console, files, paths
from ggufmake.driver import job, preview, projectors
from ggufmake.driver.configuring import RunConfig
from ggufmake.driver.snakemake_internals import Target, Workflow
from ggufmake.errors import ERROR_PREFIX
from ggufmake.revisions import EDITIONS
from ggufmake.stages import summary


@dataclass
class Answer:
    """What a command wants on standard output, if not the targets, and what it does `afterwards`."""

    as_json: bool = False
    files: Callable[[], list[str]] | None = None
    description: Callable[[], object] | None = None
    afterwards: Callable[[], None] | None = None


answer = Answer()


def close(config: RunConfig, workflow: Workflow, went_well: bool) -> None:
    if not went_well:
        _explain_failure(workflow)
        return
    # In a module, the last word belongs to the outer workflow, unless that has chosen our logger.
    speaks = not workflow.is_silent and (workflow.is_displayed or not workflow.is_module)
    if speaks and workflow.is_dry_run:
        preview.show(config, workflow, answer.as_json)
    elif speaks and not workflow.finished and not workflow.other_jobs:
        console.say(preview.NOTHING_TO_DO)
    elif speaks and not workflow.is_module:
        _sum_up(config, workflow)
    if not workflow.is_dry_run and not workflow.is_module:
        _print_answer(config, workflow)
        if answer.afterwards:
            answer.afterwards()


def _sum_up(config: RunConfig, workflow: Workflow) -> None:
    for target in sorted(workflow.targets, key=lambda target: target.files):
        if target.rule in ("all", "summarize_model", "summarize_file"):
            for path in (path for path in target.files if path.endswith(".txt")):
                console.say(f"\n{_wrapped(files.read_text(Path(path)))}")
        elif target.rule in EDITIONS:
            console.say(f"\n{_wrapped(_describe_untried(config, target))}")
    for target in workflow.targets:
        if target.rule == "report":
            text = Path(paths.REPORT_TEXT.format(**target.wildcards))
            console.say(f"\n{files.read_text(text).rstrip()}")
        elif target.rule == "publish":
            console.say(f"\nBuilt {Path(target.files[0]).parent}")


def _describe_untried(config: RunConfig, target: Target) -> str:
    """A bare .gguf has had no smoke test, so this names the target that would run one."""
    gguf, quant = target.files[0], target.wildcards.get("quant")
    record = files.read_json(paths.manifest_of(Path(gguf)))
    pattern = paths.SUMMARY if quant is None or quant in config.quants else paths.QUANT_SUMMARY
    lines = [f"Built {gguf}: {console.size(record['size'])}", *summary.describe_checks(record)]
    return "\n".join([*lines, f"  To inspect it and try a prompt, ask for {pattern.format(**target.wildcards)}"])


def _wrapped(text: str) -> str:
    """A terminal would break the lines in mid-word, and lose their indent."""
    if not console.is_interactive():
        return text.rstrip()
    width = os.get_terminal_size(console.terminal().fileno()).columns or shutil.get_terminal_size().columns
    wrapper = textwrap.TextWrapper(width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, text.rstrip().splitlines()))


def _asked_files(config: RunConfig, workflow: Workflow) -> list[str]:
    """A bare run asks for the quantized files."""
    asked = workflow.target_files
    for target in workflow.targets:
        if target.rule == "all":
            asked += [
                path for model, entry in config.models.items() if entry.by_default for path in products(config, model)
            ]
        elif not {*target.files} & {*asked}:  # it was named by its rule
            asked += target.files[:1]
    return [path for path in asked if Path(path).exists()]


def products(config: RunConfig, model: str, quants: list[str] | None = None) -> list[str]:
    """A model's quantized files, its projector, and its adapter if that is a file of its own."""
    made = [paths.QUANT.format(model=model, quant=quant) for quant in quants or config.quants_of(model)]
    adapter = config.models[model].adapter
    besides = [paths.PROJECTOR] * projectors.has_one(model) + [paths.LORA] * bool(adapter and not adapter.merge)
    return made + [pattern.format(model=model) for pattern in besides if made]


def _print_answer(config: RunConfig, workflow: Workflow) -> None:
    asked = answer.files() if answer.files else _asked_files(config, workflow)
    asked = [os.path.abspath(path) if workflow.has_moved else path for path in dict.fromkeys(asked)]
    try:
        if answer.as_json:
            console.print_json(answer.description() if answer.description else {"files": asked})
        else:
            print("".join(f"{path}\n" for path in asked), end="", flush=True)
    except BrokenPipeError:
        console.silence(sys.stdout)


def _explain_failure(workflow: Workflow) -> None:
    """Steps that failed for one cause share its telling. If no step of ours failed, Snakemake has said what did."""
    steps_by_cause: dict[str, list[str]] = {}
    for step in sorted(workflow.failed, key=lambda step: step.title):
        steps_by_cause.setdefault(job.cause_in(Path(step.log)), []).append(
            f"{step.title} failed. Its log is {step.log}"
        )
    if workflow.was_interrupted:
        steps_by_cause.pop(job.WAS_STOPPED, None)
        console.say("Stopped. The same command goes on from here.")
    if not steps_by_cause:
        return
    if built := sorted(f"built   {step.outputs[0]}" for step in workflow.finished if step.manifest):
        console.say("\n" + "\n".join(built))
    for cause, steps in steps_by_cause.items():
        console.say("\n" + _wrapped("\n".join([*steps, f"{ERROR_PREFIX}{cause}"])))
