"""Check GGUF files against their manifests."""

import argparse
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ggufmake import console, files, manifest, paths
from ggufmake.errors import UserError

PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")


def _problem(file: Path) -> str | None:
    if not file.is_file():
        return "there is no such file"
    if file.suffix.lower() != ".gguf":
        return "it is not a .gguf file"
    try:
        record = manifest.load(paths.manifest_of(file.with_name(PART.sub("", file.name))))
    except UserError as error:
        return str(error).replace("\n", " ")
    expected = next((part for part in record.get("parts", []) if part["file"] == file.name), record)
    if (size := file.stat().st_size) != expected["size"]:
        return f"it has {size} bytes, and its manifest says {expected['size']}"
    if (digest := files.sha256(file)) != expected["sha256"]:
        return f"its SHA-256 is {digest}, and its manifest says {expected['sha256']}"
    return None


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("ggufmake verify", description=__doc__)
    parser.add_argument(
        "files", type=Path, nargs="+", help="GGUF files, or parts of one, with the manifest beside them"
    )
    chosen, failed = parser.parse_args(arguments).files, False
    with ThreadPoolExecutor(4) as pool:
        for file, problem in zip(chosen, pool.map(_problem, chosen), strict=True):
            print(console.inert(f"{file}: FAILED: {problem}" if problem else f"{file}: OK"), flush=True)
            failed |= bool(problem)
    sys.exit(failed)
