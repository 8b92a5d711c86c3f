import json
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from ggufmake import config, console, files, paths, records
from ggufmake.commands import options
from ggufmake.driver import configuring, launch, projectors
from ggufmake.driver.freshness import Freshness
from ggufmake.driver.sizing import size_of
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.named_types import KnownTypes


def _with_unconfigured_models(config_files: list[Path], types: KnownTypes) -> dict[str, Any]:
    """The config, and the models that `ggufmake quantize` or `ggufmake rebuild` has built beside its own."""
    settings, others = config.merged(config.in_force(config_files)), dict[str, Any]()
    for path in sorted(paths.CONFIGS.glob("*.json"), key=lambda path: path.stat().st_mtime):
        with suppress(UserError, KeyError):
            for name, entry in files.read_json(path)["models"].items():
                if any(file.name.startswith((f"{name}.", f"{name}-")) for file in paths.GGUF.glob("*.gguf")):
                    others[name] = entry | {"by_default": False}
    own = settings.get("models") or config.read(config.SHIPPED)["models"]
    if others and "models" not in settings:
        own = {name: entry for name, entry in own.items() if _was_tried(paths.BASE.format(model=name))}
        return settings | {"models": own | others}
    apart = {name: entry for name, entry in others.items() if not any(types.collide(name, each, ()) for each in own)}
    return settings | {"models": own | apart}


def _was_tried(path: str) -> bool:
    return Path(path).exists() or records.place_of(path, "failure").exists()


def _targets(settings: config.Config, model: str, is_configured: bool) -> Iterator[tuple[str, bool]]:
    """What a bare run would build, and whatever else has been tried. Not all of them are worth a row."""
    entry, configured = settings.models[model], settings.quants_of(model)
    names = {path.stem.removeprefix(f"{model}-") for path in paths.GGUF.glob("*.gguf")}
    quants = [*configured, *sorted(name for name in names if name.lower() in (*settings.types.files, *entry.recipes))]
    patterns = [(paths.BASE, "", entry.by_default and not settings.small_disk)]
    patterns += [(paths.QUANT, quant, entry.by_default and quant in configured) for quant in dict.fromkeys(quants)]
    patterns += [(paths.LORA, "", False)] if entry.adapter and not entry.adapter.merge else []
    patterns += [(paths.PROJECTOR, "", False), (paths.SMALL_PROJECTOR, "", False)] * projectors.has_one(model)
    patterns += [(paths.CORPUS, "", False), (paths.IMATRIX, "", False)]
    if is_configured and configured:
        patterns += [(paths.SUMMARY, "", entry.by_default), (paths.REPORT, "", False)]
        patterns += [(paths.PUBLISH_CHECKSUMS, "", False)]
    for pattern, quant, is_default in patterns:
        if _was_tried(path := pattern.format(model=model, quant=quant)) or is_default:
            yield path, True
    for pattern in (paths.SMOKE, paths.EVALUATION):
        tried = (path for quant in quants if _was_tried(path := pattern.format(model=model, quant=quant)))
        yield from ((path, False) for path in tried)


def _state(path: str, freshness: Freshness, failures: dict[Step, str]) -> str:
    reason = freshness.why_stale(path)
    state = "not built" if not Path(path).exists() else f"stale: {reason}" if reason else "fresh"
    if any(step.rule == "smoke" and path in step.inputs for step in failures):
        return "failed its smoke test"
    return f"{state}; the last attempt failed" if any(path in step.outputs for step in failures) else state


def _disk_used() -> dict[str, int]:
    seen: set[tuple[int, int]] = set()
    folders = sorted(path for path in paths.ROOT.glob("*") if path.is_dir())
    usage = {str(folder): files.disk_used(folder, seen) for folder in folders}
    usage |= {"total": sum(usage.values()), f"shared cache, {paths.cache()}": files.disk_used(paths.cache(), seen)}
    return {name: size for name, size in usage.items() if size}


@click.command(context_settings=options.PASSING_ON, options_metavar="[--configfile FILE]")
@options.as_json
@options.passed_on
def status(as_json: bool, passed: tuple[str, ...]) -> None:
    """Show what exists, what is stale or has failed and why, and the disk used."""
    config_files = launch.config_files(list(passed))
    configured = configuring.load(config_files)
    everything = _with_unconfigured_models(config_files, configured.types)
    settings = configuring.validated(everything, "with the models that have no config")
    targets = {
        path: has_row
        for model, entry in settings.models.items()
        for path, has_row in _targets(settings, model, entry == configured.models.get(model))
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(everything))
        freshness = launch.dry_run(map(Path, targets), [*passed, "--configfile", f"{scratch}/config.json"])
    failures = freshness.failures()
    states = {Path(path): _state(path, freshness, failures) for path, has_row in targets.items() if has_row}
    states |= {path: "not in the config" for path in sorted(paths.GGUF.glob("*.gguf")) if path not in states}
    if as_json:
        listed = [{"path": path, "size": size_of(path) or None, "state": state} for path, state in states.items()]
        failed = [{"step": step.title, "cause": cause} for step, cause in failures.items()]
        console.print_json({"files": listed, "failures": failed, "disk": _disk_used()})
        return
    rows = [[path, console.size(path.stat().st_size) if path.exists() else "", state] for path, state in states.items()]
    print(console.inert(tabulate(rows, ["file", "size", "state"])))
    for step, cause in failures.items():
        print(console.inert(f"\nfailed  {step.title}\n{textwrap.indent(cause, ' ' * 8)}"))
    print("\n" + tabulate([[name, console.size(size)] for name, size in _disk_used().items()], ["folder", "disk"]))
