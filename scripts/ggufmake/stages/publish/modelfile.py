"""Ollama's Modelfile."""

from dataclasses import dataclass

from ggufmake.llama import template
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Manifest
from ggufmake.stages.publish import go_template

NAME = "Modelfile"


@dataclass(frozen=True)
class Modelfile:
    """With no text where Ollama would get the prompt wrong. The notes are for the model card."""

    text: str | None
    notes: list[str]


def _layout(build: Build, model: Model) -> go_template.Layout:
    # Ollama adds BOS where the file asks for it, so the template must not add another.
    bos = model.token_text(model.bos) if model.adds_bos else ""
    return go_template.derive(lambda messages: template.render(build, model, messages).removeprefix(bos))


def _stops(model: Model, record: Manifest, after_reply: str) -> list[str]:
    """The source's stop tokens, and any other of llama.cpp's with which the template ends a reply."""
    named = record["checks"]["special_tokens"]["stop_tokens"]
    texts = {n: model.piece(n).decode(errors="replace") for n in range(model.vocab_size) if model.stops(n)}
    return [text for n, text in texts.items() if text and (model.token_text(n) in named or text in after_reply)]


def compose(build: Build, model: Model, record: Manifest, adapter: str | None) -> Modelfile:
    """For the file of a published manifest."""
    lines, notes, after_reply = [f"FROM ./{record['file']}"], [], ""
    if "parts" in record:
        notes.append(f"Ollama cannot read parts. Join them into {record['file']} with llama-gguf-split --merge first.")
    if adapter:
        lines.append(f"ADAPTER ./{adapter}")
    jinja = model.metadata("tokenizer.chat_template")
    if jinja and not model.embeds:
        try:
            layout = _layout(build, model)
        except go_template.Inexpressible as reason:
            return Modelfile(None, [f"There is no Modelfile. The chat template has no form for Ollama: {reason}."])
        lines.append(f'TEMPLATE """{layout.go()}"""')
        after_reply = layout.assistant_to_user
        notes += layout.limits
        if "strftime_now" in jinja:
            notes.append("Any date in the template stays at the day when this file was made.")
        if "tools" in jinja or "think" in jinja:
            notes.append("The template covers plain chat, without tool calls or a switch for thinking.")
    elif not model.embeds:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
        notes.append("The model has no chat template, so a prompt reaches it as it is.")
    for stop in [] if model.embeds else _stops(model, record, after_reply):
        if stop.isprintable() and '"' not in stop:  # a Modelfile has no escapes
            lines.append(f'PARAMETER stop "{stop}"')
        else:
            notes.append(f"The stop token {stop!r} cannot be written in a Modelfile; the GGUF itself names it.")
    return Modelfile("".join(f"{line}\n" for line in [*(f"# {note}" for note in notes), *lines]), notes)
