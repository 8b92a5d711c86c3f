"""Runs one of llama.cpp's programs that loads a model."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ggufmake.console import Progress
from ggufmake.errors import UserError


def run(
    program: Path, arguments: Sequence[object], folder: Path, step: re.Pattern[str], progress: Progress, remedy: str
) -> str:
    """Returns all that it printed. Each match of `step` in that is one step of progress."""
    # The programs read their options from these too, and a result must not depend on the user's shell.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    command, output = [str(program), *map(str, arguments)], ""
    print(*command, flush=True)
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0
    ) as process:
        while process.stdout and (text := process.stdout.read(1 << 16).decode(errors="replace")):
            print(text, end="", flush=True)
            output += text
            progress.add(len(step.findall(output)) - progress.done)
    if process.returncode:
        ending = "\n".join(output.splitlines()[-8:])
        if process.returncode == -9:
            remedy = "It was killed. Unless you stopped it, it ran out of memory: close other programs."
        raise UserError(f"{program.name} failed:\n{ending}", remedy)
    return output
