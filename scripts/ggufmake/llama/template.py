"""Renders a file's chat template as llama.cpp does."""

from collections.abc import Mapping, Sequence

from ggufmake.llama import jinja_engine
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model


def special_tokens(model: Model) -> dict[str, str]:
    return {"bos_token": model.token_text(model.bos), "eos_token": model.token_text(model.eos)}


def render(
    build: Build, model: Model, messages: Sequence[Mapping[str, object]], add_generation_prompt: bool = True
) -> str:
    """With the variables that llama.cpp gives it. Raises jinja_engine.TemplateError."""
    variables = {"messages": messages, "add_generation_prompt": add_generation_prompt, **special_tokens(model)}
    return jinja_engine.render(build.bin("template"), model.metadata("tokenizer.chat_template") or "", variables)


def without_bos(model: Model, rendered: str) -> str:
    """llama-server takes off the template's BOS where the tokenizer is to add one."""
    return rendered.removeprefix(model.token_text(model.bos)) if model.adds_bos else rendered


def chat_tokens(model: Model, rendered: str) -> list[int]:
    """As llama-server makes them."""
    return model.tokenize(without_bos(model, rendered), add_special=True)
