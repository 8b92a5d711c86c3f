"""The Python interface. Each call runs the command in a process of its own, so it leaves yours as it was."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, cast

from ggufmake.commands.vetting.verdict import Verdict
from ggufmake.errors import ERROR_PREFIX, UserError
from ggufmake.results import Quantized

Location = str | os.PathLike[str]


def _run(arguments: list[str], folder: Location, quiet: bool) -> Any:
    """Returns the command's JSON, or raises what it says has gone wrong."""
    command, said = [sys.executable, "-P", "-m", "ggufmake.cli", *arguments], []
    with tempfile.TemporaryFile() as result:
        options: dict[str, Any] = {"stdout": result, "stderr": subprocess.PIPE, "errors": "replace"}
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, **options) as process:
            try:
                for line in process.stderr or ():
                    said.append(line)
                    if not quiet:
                        sys.stderr.write(line)
            except BaseException:
                process.terminate()
                raise
        result.seek(0)
        if printed := result.read():
            return json.loads(printed)
    text = "".join(said).strip()
    cause, _, remedy = (text.partition(ERROR_PREFIX)[2] or text).partition("\n")
    raise UserError(cause, remedy)


def _location(value: Location) -> str:
    """A path that exists is the caller's, wherever the work folder is. Anything else may be a Hub id."""
    return os.path.abspath(value) if isinstance(value, os.PathLike) or os.path.exists(value) else value


def _options(**values: object) -> list[str]:
    named = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value is not None}
    return [option if value is True else f"{option}={value}" for option, value in named.items() if value is not False]


def quantize(
    source: Location,
    types: str | Iterable[str] = (),
    *,
    folder: Location = ".",
    revision: str | None = None,
    name: str | None = None,
    imatrix: bool | Location = False,
    size: str | int | None = None,
    calibration_text: Location | None = None,
    adapter: Location | None = None,
    merge: bool = True,
    text_only: bool = False,
    report: bool = False,
    small_disk: bool = False,
    cores: int | None = None,
    quiet: bool = False,
    snakemake_options: Sequence[str] = (),
) -> Quantized:
    """`ggufmake quantize`, with its files under `folder`/models. It raises UserError with the cause and a remedy."""
    os.makedirs(folder, exist_ok=True)
    options = _options(
        revision=revision,
        name=name,
        imatrix=imatrix if isinstance(imatrix, bool) else os.path.abspath(imatrix),
        size=size,
        calibration_text=calibration_text and _location(calibration_text),
        adapter=adapter and _location(adapter),
        no_merge=not merge,
        text_only=text_only,
        report=report,
        small_disk=small_disk,
        json=True,
        cores=cores,
    )
    words = [_location(source), *([types] if isinstance(types, str) else types)]
    return Quantized.from_json(_run(["quantize", *words, *options, *snakemake_options], folder, quiet))


def check(
    file: Location,
    source: Location | None = None,
    *,
    revision: str | None = None,
    repair: bool = False,
    output: Location | None = None,
    cores: int | None = None,
    quiet: bool = False,
) -> Verdict:
    """`ggufmake check`. A faulty file's verdict has not `passed`. One that is unreadable raises UserError."""
    options = _options(
        source=source and _location(source),
        revision=revision,
        repair=repair,
        output=output and os.path.abspath(output),
        json=True,
        cores=cores,
    )
    return cast(Verdict, _run(["check", os.path.abspath(file), *options], ".", quiet))
