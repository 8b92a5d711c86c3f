"""The command line of the program through which we reach llama.cpp's own Jinja engine."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ggufmake.errors import UserError

PROGRAM = "test-chat-template"
MOST_SECONDS = 20


class TemplateError(Exception):
    pass


def render(programs: Path, template: str, variables: Mapping[str, object]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in.jinja").write_text(template, encoding="utf-8")
        Path(scratch, "in.json").write_text(json.dumps(variables))
        command = [str(programs / PROGRAM), "--no-common", "--json", "in.json", "--output", "out", "in.jinja"]
        # A template that fails aborts the program, and ggml would then start a debugger.
        environment = os.environ | {"GGML_NO_BACKTRACE": "1"}
        try:
            result = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            remedy = "Give the model's entry a `chat_template` that ends."
            raise UserError(f"llama.cpp did not finish the chat template in {MOST_SECONDS} s.", remedy) from None
        if result.returncode or not Path(scratch, "out").exists():
            raise TemplateError(result.stderr.decode(errors="replace").rpartition("what():")[2].strip()[-600:])
        return Path(scratch, "out").read_bytes().decode(errors="replace")


def try_out(programs: Path) -> None:
    if (text := render(programs, "{{ messages[0].content | upper }}", {"messages": [{"content": "a"}]})) != "A":
        raise TemplateError(f"a plain template gave {text!r}")
