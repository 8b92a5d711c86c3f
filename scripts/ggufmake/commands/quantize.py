import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ggufmake import config, digests, manifest, paths
from ggufmake.commands import options
from ggufmake.driver import configuring, launch
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.manifest import Manifest, Provenance
from ggufmake.source import selection

RENAME = "Give this one another name with --name."


def _folder_settings(passed: list[str]) -> dict[str, Any]:
    """The folder's config.yaml counts, unless it is some other program's."""
    named = launch.config_files(passed)
    if not named and config.OF_FOLDER.is_file() and config.is_ours(config.OF_FOLDER):
        named = [config.OF_FOLDER]
    return config.merged(named)


def _is_same_place(entry: config.Source, source: str, is_folder: bool) -> bool:
    if entry.is_folder and is_folder:
        return Path(entry.source).resolve() == Path(source).resolve()
    return entry.is_folder == is_folder and entry.source.lower() == source.lower()


def _is_same_model(entry: config.Source, earlier: Provenance) -> bool:
    """A folder may have moved."""
    if _is_same_place(entry, earlier["source"], not earlier["commit"]):
        return True
    folder = Path(entry.source)
    names = selection.read_from(folder, is_adapter=False) if entry.is_folder and folder.is_dir() else []
    return names == [*earlier["files"]] and all(digests.of(folder / name) == earlier["files"][name] for name in names)


def _manifests_near(name: str) -> list[Manifest]:
    """Those whose files this name could collide with."""
    found, stem = [], name.lower().rpartition("-")[0] or name.lower()
    for path in paths.GGUF.glob("*.json"):
        with suppress(UserError):
            found += [manifest.load(path)] if path.name.lower().startswith(stem) else []
    return found


def _has_its_own_llama_cpp(record: Manifest) -> bool:
    return bool(record["llama_cpp"]["cmake_options"]) or not pin.is_a_package(record["llama_cpp"]["source"])


def _refuse_replacing(name: str, settings: config.Config, others: list[str], has_config: bool) -> None:
    """A model that no config here has must leave the files of every other alone."""
    entry, earlier = settings.models[name], _manifests_near(name)
    recipes = [each["type"] for each in earlier if "recipe" in each]
    for other in {*others, *(each["model"] for each in earlier)} - {name}:
        if settings.types.collide(name, other, recipes):
            raise UserError(f"The files of {name} would collide with those of the model {other}.", RENAME)
    for each in (each for each in earlier if each["model"] == name):
        file, source = paths.GGUF / each["file"], each["source"]
        if not _is_same_model(entry, source):
            raise UserError(f"{file} was made from another source, {source['source']}.", RENAME)
        is_asked = each["type"] in settings.quants and "inputs" in each
        if (
            any(each["settings"].values())
            or ("adapter" in each and each["adapter"]["merge"])
            or (is_asked and bool(each["inputs"]["imatrix"]) != settings.makes_imatrix(name, each["type"]))
            or (not has_config and _has_its_own_llama_cpp(each))
        ):
            raise UserError(
                f"{file} was made with the settings of a config.", f"Name it with --configfile. Or: {RENAME}"
            )


@click.command(context_settings=options.PASSING_ON, options_metavar="SOURCE [TYPE...] [OPTIONS]")
@click.option("--revision", help="A branch, tag or commit of a Hub model.")
@click.option("--name", help="The model's name in file names; by default the last part of SOURCE.")
@options.passed_on
def quantize(revision: str | None, name: str | None, passed: tuple[str, ...]) -> None:
    """Build and try a Hub model or a folder, with no config. Any other option goes to Snakemake."""
    words = list(itertools.takewhile(lambda word: not word.startswith("-"), passed))
    if not words or not words[0]:
        raise UserError("Name a source.", "For example: ggufmake quantize HuggingFaceTB/SmolLM2-135M-Instruct q4_k_m")
    (source, *types), rest = words, list(passed[len(words) :])
    given = {"source": source, "revision": revision}
    entry = config.validated(config.Source, given, "the command line")
    if entry.is_folder and Path.cwd().is_relative_to(Path(entry.source).resolve()):
        raise UserError("That would write into the source folder.", "Run the command from a folder outside it.")
    name = name or (Path(entry.source).resolve() if entry.is_folder else Path(entry.source)).name
    if not config.MODEL_NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a file: {config.NAME_RULE}.", RENAME)
    entry.keep_kind(config.built_from(name, "source"))

    settings = _folder_settings(rest)
    folder = configuring.validated(settings, "this folder's")
    configured = folder.models if "models" in settings else {}
    if own := configured.get(name):
        moved = bool(revision or entry.revision != "main") and entry.revision != own.revision
        if moved or not _is_same_place(entry, own.source, own.is_folder):
            raise UserError(f"The config has a model {name}, from another source or revision: {own.source}.", RENAME)
        quants = folder.spelt_out(types, own.recipes) or folder.quants_of(name)
        targets = [paths.QUANT_SUMMARY.format(model=name, quant=quant) for quant in quants]
        launch.become_snakemake([*rest, "--", *targets])
    else:
        stock = [quant for quant in folder.quants if quant not in folder.recipe_names]
        quants = folder.spelt_out(types) or stock or config.read(config.SHIPPED)["quants"]
        alone = settings | {"models": {name: given}, "quants": quants}
        _refuse_replacing(name, configuring.validated(alone, "the command line"), list(configured), bool(settings))
        launch.become_snakemake([*rest, *launch.as_options(alone)])
