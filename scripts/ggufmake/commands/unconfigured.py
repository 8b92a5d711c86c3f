"""Turns a source that is named on the command line into a config, which leaves the folder's other files alone."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufmake import config, digests, files, manifest, paths
from ggufmake.commands import adapter_base
from ggufmake.driver import configuring, launch
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.manifest import Manifest, Provenance
from ggufmake.source import selection

RENAME = "Give this one another name with --name."
COMMAND_LINE = "the command line"
PRECISION = re.compile(r"[-._](b?f16|f32|fp16)$", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    """Each of the `sizes` is a recipe.

    A command without options of its own `goes_on` with those of the last `quantize` of the source, and `may_make_any`
    type, not only those that it names.
    """

    source: str
    types: Sequence[str] = ()
    revision: str | None = None
    name: str | None = None
    adapter: str | None = None
    merge: bool = True
    text_only: bool = False
    imatrix: bool | str = False
    calibration_text: str | None = None
    sizes: Sequence[str] = ()
    goes_on: bool = False
    may_make_any: bool = False


@dataclass(frozen=True)
class Chosen:
    """A model, the types that were asked of it, and the configs to run it with."""

    name: str
    quants: list[str]
    config_files: tuple[Path, ...]
    settings: configuring.RunConfig
    is_configured: bool


def is_a_source(word: str) -> bool:
    """No model's name has a slash."""
    return "/" in word or word.startswith("~") or Path(word).exists()


def model_named(word: str, config_files: Sequence[Path], types: Sequence[str] | None = None) -> Chosen:
    """A model of the config, or else a Hub id or a folder. With None for `types`, the caller may go on to make any."""
    if is_a_source(word) and word not in (_folder_settings(config_files).get("models") or ()):
        return choose(Request(word, types or (), goes_on=True, may_make_any=types is None), config_files)
    settings = configuring.load(config_files)
    quants = settings.spelt_out(types or (), settings.entry(word).recipes) or settings.quants_of(word)
    return Chosen(word, quants, tuple(config_files), settings, is_configured=True)


def choose(request: Request, config_files: Sequence[Path], overrides: dict[str, Any] | None = None) -> Chosen:
    """`overrides` are top-level settings. With any, or with a size, `quants` becomes just the types asked for."""
    name, given = _entry(request)
    settings = _folder_settings(config_files)
    folder = configuring.validated(settings, "this folder's")
    configured = folder.models if "models" in settings else {}
    recipes = {re.sub(r"\s", "", size.lower()): {"size": size} for size in request.sizes}
    for recipe in recipes.values():
        config.validated(config.Recipe, recipe, "--size")
    if own := configured.get(name):
        _refuse_contradicting(name, own, request, config.validated(config.ModelEntry, given, COMMAND_LINE))
        quants = [*folder.spelt_out(request.types, own.recipes), *recipes] or folder.quants_of(name)
        if not recipes and overrides is None:
            return Chosen(name, quants, tuple(config_files), folder, is_configured=True)
        given = _as_written(settings["models"][name])
        recipes = (given.get("recipes") or {}) | recipes
    else:
        if request.goes_on:
            given = _last_entry(name, given)
        stock = [quant for quant in folder.quants if quant not in folder.recipe_names]
        quants = (
            [*folder.spelt_out(request.types, given.get("recipes", ())), *recipes]
            or stock
            or config.read(config.SHIPPED)["quants"]
        )
    given |= {"recipes": recipes} if recipes else {}
    # The sets may name recipes of the models that are left out.
    alone = settings | (overrides or {}) | {"models": {name: given}, "quants": quants, "sets": None}
    checked = configuring.validated(alone, COMMAND_LINE)
    if not own:
        _refuse_replacing(name, checked, list(configured), bool(settings), request.may_make_any)
    return Chosen(name, checked.quants, (launch.stored(alone),), checked, is_configured=False)


def _as_written(entry: Any) -> dict[str, Any]:
    return {"source": entry} if isinstance(entry, str) else {key.lower(): value for key, value in entry.items()}


def _folder_settings(config_files: Sequence[Path]) -> dict[str, Any]:
    """The folder's config.yaml counts, unless it is some other program's."""
    if not config_files and config.OF_FOLDER.is_file() and config.is_ours(config.OF_FOLDER):
        return config.read(config.OF_FOLDER)
    return config.merged(config_files)


def _source(given: dict[str, Any]) -> config.Source:
    source = config.validated(config.Source, given, COMMAND_LINE)
    if source.is_folder and Path.cwd().is_relative_to(Path(source.source).resolve()):
        raise UserError("That would write into the source folder.", "Run the command from a folder outside it.")
    return source


def _default_name(source: config.Source) -> str:
    if source.is_gguf:
        return PRECISION.sub("", Path(paths.SPLIT_PART.sub("", source.source)).stem)
    return (Path(source.source).resolve() if source.is_folder else Path(source.source)).name


def _entry(request: Request) -> tuple[str, dict[str, Any]]:
    """The model's name, and its entry as a config would have it. A merged model is named after its adapter."""
    given: dict[str, Any] = {"source": request.source, "revision": request.revision}
    source, adapter = _source(given), {"source": request.adapter} if request.adapter else None
    if not adapter and (base := adapter_base.find(source, request.name or _default_name(source))):
        given, adapter = base, given
    if not request.merge and not adapter:
        raise UserError("--no-merge needs an adapter.", "Name one with --adapter.")
    name = request.name or _default_name(_source(adapter if adapter and request.merge else given))
    if not config.MODEL_NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a file: {config.NAME_RULE}.", RENAME)
    further = {
        "adapter": adapter and adapter | {"merge": request.merge},
        "imatrix": request.imatrix,
        "text_only": request.text_only,
        "calibration_text": request.calibration_text,
    }
    return name, given | {key: value for key, value in further.items() if value}


def remember(chosen: Chosen) -> None:
    """After a run that went well, so that pick, serve and chat use the model's files as they are."""
    if not chosen.is_configured:
        entry = files.read_json(chosen.config_files[0])["models"][chosen.name]
        files.write_json(paths.LAST_ENTRIES / files.digest(chosen.name), entry)


def _last_entry(name: str, given: dict[str, Any]) -> dict[str, Any]:
    with suppress(OSError, UserError):
        entry = dict(files.read_json(paths.LAST_ENTRIES / files.digest(name)))
        then, now = (_source({key: each.get(key) for key in ("source", "revision")}) for each in (entry, given))
        if _is_at(then, now) and now.revision in ("main", then.revision):
            return entry
    return given


def _refuse_contradicting(name: str, own: config.ModelEntry, request: Request, entry: config.ModelEntry) -> None:
    entry.keep_kind(config.built_from(name, "source"))
    moved = bool(request.revision or entry.revision != "main") and entry.revision != own.revision
    if moved or not _is_same_place(entry, own.source, own.is_folder):
        raise UserError(f"The config has a model {name}, from another source or revision: {own.source}.", RENAME)
    differs = {
        "imatrix": request.imatrix and entry.imatrix != own.imatrix,
        "text_only": request.text_only and not own.text_only,
        "calibration_text": entry.calibration_text and entry.calibration_text != own.calibration_text,
        "adapter": entry.adapter
        and not (own.adapter and own.adapter.merge == entry.adapter.merge and _is_at(entry.adapter, own.adapter)),
    }
    for key in filter(differs.__getitem__, differs):
        raise UserError(f"The config has a model {name}, with another `{key}`.", f"Set it there. Or: {RENAME}")


def _is_at(one: config.Source, other: config.Source) -> bool:
    return _is_same_place(one, other.source, other.is_folder)


def _is_same_place(entry: config.Source, source: str, is_folder: bool) -> bool:
    if entry.is_folder and is_folder:
        return Path(entry.source).resolve() == Path(source).resolve()
    return entry.is_folder == is_folder and entry.source.lower() == source.lower()


def _is_same_model(entry: config.Source, earlier: Provenance, is_adapter: bool = False) -> bool:
    """A folder may have moved."""
    if _is_same_place(entry, earlier["source"], not earlier["commit"]):
        return True
    folder = Path(entry.source)
    if entry.is_folder and folder.is_file():
        return digests.of(folder) in earlier["files"].values()
    names = selection.read_from(folder, is_adapter) if entry.is_folder and folder.is_dir() else []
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


def _has_another_adapter(entry: config.ModelEntry, record: Manifest) -> bool:
    """A separate adapter concerns only its own file."""
    then, now = record.get("adapter"), entry.adapter
    if record["type"] != "lora":
        then, now = then if then and then["merge"] else None, now if now and now.merge else None
    elif not now or now.merge:
        return False
    return not _is_same_model(now, then, is_adapter=True) if then and now else bool(then or now)


def _refuse_replacing(name: str, settings: config.Config, others: list[str], has_config: bool, any_type: bool) -> None:
    """A model that no config here has must leave the files of every other alone."""
    entry, earlier = settings.models[name], _manifests_near(name)
    own_types = [each["type"] for each in earlier if "recipe" in each or "variant" in each]
    for other in {*others, *(each["model"] for each in earlier)} - {name}:
        if settings.types.collide(name, other, [*own_types, *entry.recipes]):
            raise UserError(f"The files of {name} would collide with those of the model {other}.", RENAME)
    for each in (each for each in earlier if each["model"] == name):
        file, source = paths.GGUF / each["file"], each["source"]
        by_config = f"Name the config that it was made with, with --configfile. Or: {RENAME}"
        if not _is_same_model(entry, source):
            raise UserError(f"{file} was made from another source, {source['source']}.", RENAME)
        if _has_another_adapter(entry, each):
            adapter = f"the adapter {each['adapter']['source']}" if "adapter" in each else "no adapter"
            raise UserError(f"{file} was made with {adapter}.", by_config)
        if any(each["settings"].values()) or (not has_config and _has_its_own_llama_cpp(each)):
            raise UserError(f"{file} was made with the settings of a config.", by_config)
        is_asked = (any_type or each["type"] in settings.quants) and "inputs" in each
        if is_asked and each["inputs"].get("imatrix") and not settings.uses_imatrix(name, each["type"]):
            raise UserError(f"{file} was made with an imatrix.", f"Run quantize with --imatrix. Or: {by_config}")
