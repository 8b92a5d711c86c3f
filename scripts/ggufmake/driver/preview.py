"""What a dry run shows: each step that would run and why, with its disk and a rough time."""

import os
import re
from dataclasses import asdict, dataclass

from ggufmake import console
from ggufmake.driver import disk
from ggufmake.driver.configuring import RunConfig
from ggufmake.driver.freshness import CONDITION, Need, Verdict
from ggufmake.driver.sizing import overlapping_jobs
from ggufmake.driver.snakemake_internals import Workflow
from ggufmake.driver.step import Step

# In seconds: once, and for each GB of unquantized weights on one core. They follow the times in docs/.
COSTS = {
    "convert": (4, 7), "import_gguf": (2, 3), "convert_adapter": (5, 4), "quantize": (1, 3), "stats": (1, 1),
    "smoke": (1, 1.5), "corpus": (15, 170), "imatrix": (2, 90), "sensitivity": (30, 420), "tune": (20, 380),
    "passages": (10, 50), "reference": (5, 50), "score": (10, 55), "speed": (6, 20), "publish": (1, 0.2),
    "projector": (60, 20),
}  # fmt: skip
BOOKKEEPING = (0.5, 0)
# The IQ types below four bits search a codebook.
SEARCHING_TYPE, SEARCHING_COST = re.compile("iq[123]"), (2, 20)
SCALED_BY_TOKENS, SCALED_BY_EFFORT = ("corpus", "imatrix", "sensitivity", "tune"), ("passages", "reference", "score")
USUAL_TOKENS = 16384
BYTES_PER_SECOND = 50e6
COMPILING_CORE_SECONDS = {"library": 100, "multimodal": 100}
COMPILING_ANY_PART = 30
NOTHING_TO_DO = "Nothing to be done: everything is up to date."


@dataclass(frozen=True)
class Planned:
    """A step that is not `certain` runs only if its inputs come out differently. None stands for an unknown figure."""

    step: str
    outputs: list[str]
    reason: str
    certain: bool
    bytes: int | None = None
    seconds: float | None = None


def _seconds(config: RunConfig, step: Step, model: disk.FileSizes | None, cores: int) -> float | None:
    if step.rule == "build_llama_cpp" and not (config.build.folder / f"{step.wildcards['part']}.done").exists():
        return COMPILING_CORE_SECONDS.get(step.wildcards["part"], COMPILING_ANY_PART) / cores
    if step.rule not in (*COSTS, "download"):
        return BOOKKEEPING[0]
    if not model or not step.model:
        return None
    if step.rule == "download":
        return BOOKKEEPING[0] + model.to_download / BYTES_PER_SECOND + model.weights / 1e9
    is_searching = step.rule == "quantize" and SEARCHING_TYPE.match(step.wildcards["quant"].lower())
    once, per_gigabyte = SEARCHING_COST if is_searching else COSTS[step.rule]
    scale = config.evaluation.effort if step.rule in SCALED_BY_EFFORT else 1
    if step.rule in SCALED_BY_TOKENS:
        scale = config.models[step.model].calibration_tokens / USUAL_TOKENS
    # The model runs once: to write its corpus, which gathers the imatrix too, or else over the user's text.
    if step.rule == ("corpus" if config.models[step.model].calibration_text else "imatrix"):
        return BOOKKEEPING[0]
    return once + scale * per_gigabyte * model.weights / 1e9 / cores


def _reason(step: Step, verdict: Verdict) -> str:
    is_new = not any(map(os.path.exists, step.outputs)) and verdict.reason.endswith(("is missing", "not built"))
    return "not built" if is_new else verdict.reason


def _table(rows: list[Planned]) -> list[str]:
    """A reason stands once, above the steps that it holds for."""
    lines, width, last = [], max(len(row.step) for row in rows), ""
    for row in rows:
        if (reason := (CONDITION if not row.certain else "") + row.reason) != last:
            lines.append(f"Would run ({reason}):")
        size = "?" if row.bytes is None else console.size(row.bytes) if row.bytes >= 50_000 else ""
        time = "?" if row.seconds is None else console.duration(max(1, round(row.seconds)))
        lines.append(f"  {row.step:{width}}  {size:>9}  {time:>7}")
        last = reason
    return lines


def show(config: RunConfig, workflow: Workflow, as_json: bool) -> None:
    assert workflow.freshness
    pending, cores = dict(reversed(workflow.freshness.pending.items())), min(workflow.cores or 1, os.cpu_count() or 1)
    estimate = disk.Estimate(config, list(pending), overlapping_jobs(workflow), disk.Care.QUICK)
    rows = []
    for step, verdict in pending.items():
        reason, model = _reason(step, verdict), estimate.models.get(step.model or "")
        is_certain = verdict.need is Need.RUN or reason == "not built"
        seconds = _seconds(config, step, model, cores)
        rows.append(Planned(step.title, step.outputs, reason, is_certain, estimate.sizes.get(step), seconds))
    rows += [Planned(title, [], reason, True) for title, reason in workflow.other_jobs.items()]
    peak, seconds = estimate.needs.total(), sum(row.seconds or 0 for row in rows)
    if as_json:
        console.print_json({"steps": list(map(asdict, rows)), "peak_bytes": peak, "seconds": round(seconds)})
    elif not rows:
        console.say(NOTHING_TO_DO)
    else:
        products = [step.outputs[0] for step in pending if step.manifest or step.rule in ("report", "publish")]
        unknown = sorted({step.model for step in pending if step.model} - estimate.models.keys())
        lines = [*_table(rows), *(["Would make:"] if products else []), *(f"  {path}" for path in products)]
        time = f"roughly {console.duration(round(seconds) or 1)} on {console.counted(cores, 'core')}"
        space = f"{console.size(peak)} of disk ({console.size(disk.free())} is free)"
        lines.append(f"{console.counted(len(rows), 'step')}: {time}, and {space}.")
        lines += [f"That leaves out {', '.join(unknown)}, whose size could not be found."] if unknown else []
        console.say("\n".join(lines))
