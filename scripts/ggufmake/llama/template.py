"""Renders a chat template with llama.cpp's own Jinja engine."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model

MOST_SECONDS = 20


class TemplateError(Exception):
    pass


def render(build: Build, model: Model, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
    """The file's template, given the variables that llama.cpp gives it."""
    variables = {"bos_token": model.token_text(model.bos), "eos_token": model.token_text(model.eos)}
    variables_json = json.dumps({"messages": messages, "add_generation_prompt": add_generation_prompt, **variables})
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in.jinja").write_text(model.metadata("tokenizer.chat_template") or "", encoding="utf-8")
        Path(scratch, "in.json").write_text(variables_json)
        command = [str(build.bin("template") / "test-chat-template"), "--no-common", "--json", "in.json"]
        # A template that fails aborts the program, and ggml would then start a debugger.
        environment = os.environ | {"GGML_NO_BACKTRACE": "1"}
        command += ["--output", "out", "in.jinja"]
        try:
            result = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            remedy = "Give the model's entry a `chat_template` that ends."
            raise UserError(f"llama.cpp did not finish the chat template in {MOST_SECONDS} s.", remedy) from None
        if result.returncode:
            raise TemplateError(result.stderr.decode(errors="replace").rpartition("what():")[2].strip()[-600:])
        return Path(scratch, "out").read_bytes().decode(errors="replace")
