"""Show what exists, what is stale and why, and the disk used."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ggufmake import config, console, files, paths
from ggufmake.llama import pin
from ggufmake.run import launch, staleness


def _causes(dag: Any, job: Any) -> Iterator[str]:
    if not dag.needrun(job):
        return
    # The reason holds a change of params only if Snakemake found no other cause first.
    reason, params = dag.reason(job), dag.workflow.persistence.params_changed(job)
    if changed := staleness.changed(params.only_old, params.only_new):
        yield f"changed: {', '.join(changed)}"
    else:
        inherited = [cause for before in dag.dependencies[job] for cause in _causes(dag, before)]
        inherited += [f"{path} is newer" for path in sorted(reason.updated_input - reason.updated_input_run)]
        if reason.params_changed or reason.code_changed or reason.input_changed:
            inherited.append(f"changed: the settings of {job.rule.name}")
        yield from inherited


def _state(dag: Any, target: Path) -> str:
    if not target.exists():
        return "not built"
    job = next(job for job in dag.targetjobs if str(target) in job.output)
    if not dag.needrun(job):
        return "fresh"
    return f"stale: {next(_causes(dag, job), 'one of its inputs must be made again')}"


def _targets(settings: config.Config) -> list[Path]:
    """What a bare run would build, and whatever else has been built."""
    wanted: dict[str, bool] = {}
    for model, entry in settings.models.items():
        names = {path.stem.rpartition("-")[2] for path in Path(paths.BASE).parent.glob("*.gguf")}
        known = sorted(name for name in names if name.lower() in pin.TYPES or name.lower() in entry.recipes)
        quants = dict.fromkeys([*settings.quants_of(model), *known])
        wanted[paths.BASE.format(model=model)] = entry.by_default
        for quant in quants:
            wanted[paths.QUANT.format(model=model, quant=quant)] = entry.by_default and quant in settings.quants
        wanted[paths.LORA.format(model=model)] = False
        wanted[paths.SUMMARY.format(model=model)] = entry.by_default
        wanted[paths.REPORT.format(model=model)] = False
    return [Path(target) for target, is_default in wanted.items() if is_default or Path(target).exists()]


def main(arguments: list[str]) -> None:
    argparse.ArgumentParser(usage="ggufmake status [--configfile FILE]", description=__doc__).parse_known_args(
        arguments
    )
    targets = _targets(config.load(launch.config_files(arguments)))
    built = [target for target in targets if target.exists()]
    dag = launch.dry_run(built, arguments) if built else None
    rows = [[path, console.size(path.stat().st_size) if path in built else "", _state(dag, path)] for path in targets]
    strays = sorted(set(Path(paths.BASE).parent.glob("*.gguf")) - set(targets))
    rows += [[path, console.size(path.stat().st_size), "not in the config"] for path in strays]
    print(console.inert(tabulate(rows, ["file", "size", "state"])))

    seen: set[tuple[int, int]] = set()
    folders = sorted(path for path in paths.ROOT.glob("*") if path.is_dir())
    usage = {str(folder): files.disk_used(folder, seen) for folder in folders}
    usage |= {"total": sum(usage.values()), f"shared cache, {paths.cache()}": files.disk_used(paths.cache(), seen)}
    print("\n" + tabulate([[name, console.size(size)] for name, size in usage.items() if size], ["folder", "disk"]))
