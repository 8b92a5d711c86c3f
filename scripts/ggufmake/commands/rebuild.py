from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from ggufmake import __version__, config, console, files, manifest, paths
from ggufmake.commands import options
from ggufmake.driver import configuring, launch
from ggufmake.errors import UserError
from ggufmake.llama import hub_choice, pin
from ggufmake.llama.build import Build
from ggufmake.manifest import FileDigest, LlamaCppIdentity, Manifest, Provenance
from ggufmake.revisions import EDITIONS, MOSTLY_ALIKE
from ggufmake.source.selection import PROCESSOR_FILES

SAME_VERSIONS = "Install the versions that the manifest names, and use the same inputs."


def _source(recorded: Provenance, given: Path | None, origin: Path, option: str) -> dict[str, str]:
    if given:
        return {"source": str(given.absolute())}
    if recorded["commit"]:
        gguf = config.HUB_GGUF.fullmatch(recorded["source"])
        page = f"{gguf['id']}/blob/main/{quote(gguf['file'])}" if gguf else recorded["source"]
        return {"source": f"https://huggingface.co/{page}", "revision": recorded["commit"]}
    # A relative path was relative to the work folder, in whose models/gguf the manifest lay.
    for folder in (origin.absolute().parent / ".." / ".." / recorded["source"], Path(recorded["source"])):
        if folder.exists():
            return {"source": str(folder.resolve())}
    raise UserError(
        f"The file was made from a folder, {recorded['source']}, which is not here.", f"Name it with {option}."
    )


def _settings(record: Manifest) -> dict[str, object]:
    """A manifest may be anyone's, so it cannot make us run a repository's code. The bytes do not depend on that."""
    recorded = record["settings"]
    is_unproved = recorded.get("trust_remote_code") or record["checks"].get("logits", {}).get("result") == "not run"
    return {
        "chat_template": recorded["chat_template"],
        "stop_tokens": recorded["stop_tokens"],
        "accept": list(dict.fromkeys([*recorded["accept"], *(["logits"] if is_unproved else [])])),
        "anonymous": recorded.get("anonymous", True),  # before this setting, no file named its source
        "text_only": record["source"]["files"].keys().isdisjoint(PROCESSOR_FILES),
    }


def _tree(recorded: LlamaCppIdentity, given: Path | None, is_trusted: bool) -> str | dict[str, str] | None:
    """The config's `llama_cpp.source`. A manifest may be anyone's, so alone it never makes us build what it names."""
    source, commit = recorded["source"], recorded["commit"]
    if given:
        return str(given.absolute())
    if pin.is_a_package(source):
        return None
    is_folder = Path(source).is_absolute() and Path(source).is_dir()
    is_reachable = is_folder or (commit and ":" in source)
    if is_trusted and is_reachable:
        return source if is_folder else {"git": source, "revision": str(commit)}
    raise UserError(
        f"The file was made with a llama.cpp of its maker's choice: {source}{f' at {commit}' if commit else ''}.",
        "Name your copy of it with --llama-cpp FOLDER."
        + (" Or, if you trust that code to run on this machine, pass --trust-llama-cpp." if is_reachable else ""),
    )


def _kept(what: str, recorded: FileDigest, given: Path | None, origin: Path) -> str:
    """A copy of an input that varies with the CPU, under its recorded name, which may enter the bytes."""
    name = Path(recorded["file"]).name
    places = (
        [given]
        if given
        else [origin.parent / name, origin.parent / hub_choice.hidden(name), origin.parent / ".." / "imatrix" / name]
    )
    found = next((place for place in places if place.is_file()), None)
    if not found:
        raise UserError(f"The file was made with the {what} {name}, which is not here.", f"Name it with --{what}.")
    if (digest := files.sha256(found)) != recorded["sha256"]:
        raise UserError(
            f"The {what} {found} differs: its SHA-256 is {digest}, and the manifest says {recorded['sha256']}.",
            f"Name the original with --{what}. One that is made again varies with the CPU.",
        )
    copy = paths.WORK / "inputs" / digest[:16] / name
    if not copy.exists():
        files.write_bytes(copy, found.read_bytes())
    return str(copy)


def _differences(label: str, recorded: Any, actual: Any) -> Iterator[str]:
    if isinstance(recorded, dict) and isinstance(actual, dict):
        for key in sorted(recorded.keys() | actual.keys()):
            yield from _differences(f"{label} {key}".strip(), recorded.get(key), actual.get(key))
    elif recorded != actual:
        yield f"  {label}: {recorded or 'absent'} in the manifest, {actual or 'absent'} here"


def _refuse_overwriting(record: Manifest, target: Path, origin: Path) -> None:
    is_projector = "projector" in _rules_behind(record)
    base = Path((paths.PROJECTOR if is_projector else paths.BASE).format(model=record["model"]))
    expected = {
        target: record["sha256"],
        base: (record["inputs"]["unquantized"] if "inputs" in record else record)["sha256"],
    }
    for file, digest in expected.items():
        there = paths.manifest_of(file)
        if there.exists() and (there.samefile(origin) or manifest.load(there)["sha256"] != digest):
            raise UserError(f"This folder already has its own {file}.", "Run the command in an empty folder.")


def _rules_behind(record: Manifest) -> list[str]:
    if record.get("type") == "lora":
        return ["convert_adapter"]
    if record.get("type") in (manifest.PROJECTOR, manifest.SMALL_PROJECTOR):
        return ["projector", *["quantize_projector"] * ("inputs" in record)]
    first = "import_gguf" if "import_gguf" in record.get("editions", {}) else "convert"
    return [first, *(["tune"] if "recipe" in record else ["quantize"] if "inputs" in record else [])]


def _foresee_other_bytes(record: Manifest, origin: Path, build: Build) -> None:
    """Refuses where this ggufmake is known to write the file differently, and names what else is not as it was."""
    version, editions = record["packages"]["ggufmake"], record.get("editions", {})
    steps = [(rule, editions.get(rule, 1), EDITIONS[rule]) for rule in _rules_behind(record)]
    if changed := [rule for rule, then, now in steps if then != now and (rule, then, now) not in MOSTLY_ALIKE]:
        raise UserError(
            f"ggufmake {__version__} would give other bytes than those in {origin}: its {changed[0]} step differs.",
            f"ggufmake {version}, which made the file, would give the same.",
        )
    for rule, *_ in MOSTLY_ALIKE.intersection(steps):
        console.say(f"If ggufmake {version}'s {rule} step got this model wrong, only that version gives its bytes.")
    doubts = [
        *_differences("packages", record["packages"], manifest.versions() | {"ggufmake": version}),
        *_differences("llama_cpp", manifest.deciding(record["llama_cpp"]), manifest.deciding(build.identity())),
    ]
    if doubts:
        console.say("\n".join(["The bytes may differ, unless you install the versions in the manifest:", *doubts]))


@click.command(context_settings=options.PASSING_ON)
@click.argument("named", metavar="MANIFEST", type=options.PATH)
@click.option("--source", type=options.PATH, help="The model's folder, if it has moved.")
@click.option("--adapter", "adapter_folder", type=options.PATH, help="The adapter's folder, if it has moved.")
@click.option("--imatrix", type=options.PATH, help="The imatrix, if it is not with the manifest.")
@click.option("--corpus", type=options.PATH, help="A recipe's calibration corpus, if it is not with the manifest.")
@click.option(
    "--llama-cpp", "tree_folder", type=options.PATH, help="The llama.cpp source, if it was not the pinned one."
)
@click.option(
    "--trust-llama-cpp", "is_trusted", is_flag=True, help="Build and run the llama.cpp that the manifest names."
)
@options.passed_on
def rebuild(
    named: Path,
    source: Path | None,
    adapter_folder: Path | None,
    imatrix: Path | None,
    corpus: Path | None,
    tree_folder: Path | None,
    is_trusted: bool,
    passed: tuple[str, ...],
) -> None:
    """Make the file that a manifest describes again, here, with the same bytes. Any other option goes to Snakemake."""
    origin, rest = paths.manifest_of(named) if named.suffix == ".gguf" else named, list(passed)
    record = manifest.load(origin)
    model, tree = record["model"], _tree(record["llama_cpp"], tree_folder, is_trusted)
    entry: dict[str, object] = {**_settings(record), **_source(record["source"], source, origin, "--source")}
    snapshots = {"source": (paths.SNAPSHOT.format(model=model), record["source"])}
    if adapter := record.get("adapter"):
        entry["adapter"] = _source(adapter, adapter_folder, origin, "--adapter") | {"merge": adapter["merge"]}
        snapshots["adapter"] = paths.ADAPTER_SNAPSHOT.format(model=model), adapter
    if "inputs" in record and (used := record["inputs"].get("imatrix")):
        entry["imatrix"] = _kept("imatrix", used, imatrix, origin)
    if recipe := record.get("recipe"):
        entry["recipes"] = {
            record["type"]: {key: value for key, value in recipe.items() if key in config.Recipe.model_fields}
        }
        # No text has more tokens than this, so the whole of it is used.
        entry |= {"calibration_text": _kept("corpus", record["inputs"]["corpus"], corpus, origin)}
        entry |= {"calibration_tokens": config.MOST_CALIBRATION_TOKENS}
        rest = ["-j", str(int(record["inputs"]["threads"])), *rest]
    # A manifest may be anyone's, and a cmake option can name a program to run. These cannot.
    switches = [option for option in record["llama_cpp"]["cmake_options"] if config.SWITCH.fullmatch(option)]
    settings: dict[str, object] = {"models": {model: entry}, "llama_cpp": {"source": tree, "cmake_options": switches}}
    if variant := record.get("variant"):
        settings["variants"] = {record["type"]: variant}
    rest += launch.as_options(settings)
    build = configuring.load(launch.config_files(rest)).build
    if tree and not tree_folder and build.tree.sha256 != record["llama_cpp"]["sha256"]:
        raise UserError(f"{build.tree.source} does not hold the llama.cpp in {origin}.", "Name it with --llama-cpp.")
    target = paths.GGUF / Path(record["file"]).name
    _refuse_overwriting(record, target, origin)
    _foresee_other_bytes(record, origin, build)

    launch.make([snapshot for snapshot, _ in snapshots.values()], rest)
    for kind, (snapshot, recorded) in snapshots.items():
        if changed := list(_differences("", recorded["files"], files.read_json(Path(snapshot))["sha256"])):
            raise UserError("\n".join([f"These files of the {kind} differ:", *changed]), "Restore the original files.")
    launch.make([target], rest)
    result = manifest.read(target)
    if result["sha256"] != record["sha256"]:
        deciding = ("llama_cpp", "packages", "settings", "inputs")
        changed = [line for key in deciding for line in _differences(key, record.get(key), result.get(key))]
        causes = changed or ["  No recorded input differs. Has the manifest been edited?"]
        raise UserError("\n".join([f"{target} does not have the bytes in {origin}.", *causes]), SAME_VERSIONS)
    console.say(f"{target} has the same bytes as the original: SHA-256 {record['sha256']}")
    print(target)
