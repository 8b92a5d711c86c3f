import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import click

from ggufmake import console, files, manifest, paths
from ggufmake.commands import options
from ggufmake.errors import UserError
from ggufmake.llama import hub_choice


def _imatrix_digest(file: Path) -> str | None:
    """An imatrix has no manifest. Its digest is in the record beside it, or in the manifests of the files it served."""
    for path in sorted(file.parent.glob("*.json")):
        with suppress(UserError, KeyError, TypeError):
            content = files.read_json(path)
            named = content if "unreached_tensors" in content else content["inputs"]["imatrix"]
            if file.name in (named["file"], hub_choice.hidden(named["file"])):
                return str(named["sha256"])
    return None


def _problem(file: Path) -> str | None:
    if not file.is_file():
        return "there is no such file"
    if file.suffix.lower() not in (".gguf", hub_choice.HIDING_SUFFIX):
        return "it is not a .gguf file"
    try:
        record = manifest.load(paths.manifest_of(file.with_name(paths.SPLIT_PART.sub("", file.name))))
    except UserError as error:
        if digest := _imatrix_digest(file):
            return None if files.sha256(file) == digest else f"its SHA-256 is not {digest}, as recorded beside it"
        return str(error).replace("\n", " ")
    expected = next((part for part in record.get("parts", []) if part["file"] == file.name), record)
    if (size := file.stat().st_size) != expected["size"]:
        return f"it has {size} bytes, and its manifest says {expected['size']}"
    if (digest := files.sha256(file)) != expected["sha256"]:
        return f"its SHA-256 is {digest}, and its manifest says {expected['sha256']}"
    return None


@click.command()
@click.argument("chosen", metavar="FILE...", type=options.PATH, nargs=-1, required=True)
@options.as_json
def verify(chosen: tuple[Path, ...], as_json: bool) -> None:
    """Check GGUF files, or parts of one, against the manifests beside them."""
    results = []
    with ThreadPoolExecutor(4) as pool:
        for file, problem in zip(chosen, pool.map(_problem, chosen), strict=True):
            results.append({"file": file, "ok": not problem, "problem": problem})
            if not as_json:
                print(console.inert(f"{file}: FAILED: {problem}" if problem else f"{file}: OK"), flush=True)
    if as_json:
        console.print_json(results)
    sys.exit(not all(result["ok"] for result in results))
