"""Renders a file's chat template as llama.cpp does."""

from collections.abc import Mapping, Sequence

from ggufmake.llama import jinja_engine
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model


def render(
    build: Build, model: Model, messages: Sequence[Mapping[str, object]], add_generation_prompt: bool = True
) -> str:
    """With the variables that llama.cpp gives it. Raises jinja_engine.TemplateError."""
    tokens = {"bos_token": model.token_text(model.bos), "eos_token": model.token_text(model.eos)}
    variables = {"messages": messages, "add_generation_prompt": add_generation_prompt, **tokens}
    return jinja_engine.render(build.bin("template"), model.metadata("tokenizer.chat_template") or "", variables)
