import sys
from pathlib import Path

import click

from ggufmake import console, files, paths
from ggufmake.commands import any_gguf, options
from ggufmake.commands.vetting import sources
from ggufmake.commands.vetting.verdict import FAILED, Verdict
from ggufmake.errors import UserError
from ggufmake.llama import isolation
from ggufmake.llama.whole_gguf import WholeGguf
lazy from ggufmake.commands.vetting import vet


def _describe(verdict: Verdict) -> str:
    commit = f" at {verdict['commit'][:12]}" if verdict["commit"] else ""
    lines = [f"{verdict['file']} against {verdict['source']}{commit}"]
    for name, check in verdict["checks"].items():
        result = "FAILED" if check["result"] == FAILED else check["result"]
        lines.append(f"  {name.replace('_', ' '):15} {': '.join(filter(None, (result, check.get('reason'))))}")
    lines += [f"  note: {limit}" for check in verdict["checks"].values() for limit in check.get("limits", [])]
    for each in verdict["differences"]:
        values = f"{each['key']} is {each['found'] or 'absent'}, and the source calls for {each['wanted'] or 'none'}"
        lines.append(f"  fault: {values}" if each["fails"] else f"  note: {values}; no check shows an effect")
    if "kl_divergence" in verdict:
        lines.append(f"  KL divergence from the source: {verdict['kl_divergence']:.4f}")
    if "cosine" in verdict:
        lines.append(f"  cosine to the source's hidden states: {verdict['cosine']:.4f}")
    return "\n".join([*lines, _conclusion(verdict)])


def _conclusion(verdict: Verdict) -> str:
    if verdict["passed"] and verdict["checks"]["logits"]["result"] != "passed":
        return "No fault was found, but the file is not proved right: its logits could not be compared."
    if verdict["passed"]:
        is_rounded = {"kl_divergence", "cosine"} & verdict.keys()
        return "The file passed." + (" Its weights differ from the source's by rounding alone." if is_rounded else "")
    if "repaired" in verdict:
        return f"The file is wrong. {verdict['repaired']} is a corrected copy."
    if verdict["repairable"]:
        return "The file is wrong, but only in its metadata. --repair writes a corrected copy."
    return "The file is wrong, and other metadata would not mend it. Make it again with `ggufmake quantize`."


def _copys_name(gguf: WholeGguf, given: Path | None) -> Path:
    whole = Path(paths.SPLIT_PART.sub("", gguf.path.name))
    target = given or gguf.path.with_name(f"{whole.stem}-repaired.gguf")
    if target.exists() or not target.parent.is_dir():
        problem = "exists already" if target.exists() else "is in a folder that does not exist"
        raise UserError(f"{target} {problem}.", "Give the corrected copy another name with --output.")
    any_gguf.require_space(target.parent, gguf.size, "Free some space, or put the copy elsewhere with --output.")
    return target


@click.command()
@click.argument("file", type=options.PATH)
@click.option("--source", help="The model's Hub id or folder; by default what the manifest or the metadata names.")
@click.option("--revision", help="A branch, tag or commit of that source.")
@click.option("--repair", is_flag=True, help="Write a corrected copy, if only the metadata is wrong.")
@click.option("-o", "--output", type=options.PATH, help="The copy's name; by default FILE-repaired.gguf.")
@options.as_json
@options.config_files
@options.cores
def check(
    file: Path,
    source: str | None,
    revision: str | None,
    repair: bool,
    output: Path | None,
    as_json: bool,
    config_files: tuple[Path, ...],
    cores: int | None,
) -> None:
    """Prove any GGUF against the model that it was made from. Exits 1 on a fault that it has not repaired."""
    if (output and not repair) or (revision and not source):
        raise click.UsageError("--output needs --repair." if output and not repair else "--revision needs --source.")
    isolation.prepare()
    with any_gguf.quietly():
        build = any_gguf.build_for(file, config_files, cores)
        gguf = any_gguf.opened(file, build)
        gguf.require_model()
        target = _copys_name(gguf, output) if repair else None
        original = sources.find(gguf, source, revision, build.tree)
        with any_gguf.scratch(original.size * (2 if original.merged else 1)) as scratch:
            finding = vet.vet(gguf, original, build, scratch)
        verdict = finding.verdict
        if target and verdict["repairable"]:
            with files.replacing(target) as partial:
                vet.repair(gguf, finding, build, partial)
            verdict["repaired"] = str(target)
    console.print_json(verdict) if as_json else print(console.inert(_describe(verdict)))
    sys.exit(not (verdict["passed"] or "repaired" in verdict))
