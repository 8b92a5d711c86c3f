"""Ollama's Modelfile.

It carries a Go template, though Ollama can render a GGUF's Jinja since 0.30. An older one cannot, and any version
replaces a template that resembles one on its own list.
"""

from dataclasses import dataclass

from ggufmake.llama import template
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model
from ggufmake.manifest import Manifest
from ggufmake.stages.publish import go_template

NAME = "Modelfile"
FIRST_WITH_JINJA = "0.30.0"


@dataclass(frozen=True)
class Modelfile:
    """The notes are its comments, which the model card repeats."""

    lines: list[str]
    notes: list[str]

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in [*(f"# {note}" for note in self.notes), *self.lines])


def _layout(build: Build, model: Model) -> go_template.Layout:
    # Ollama adds BOS where the file asks for it, so the template must not add another.
    bos = model.token_text(model.bos) if model.adds_bos else ""
    return go_template.derive(lambda messages: template.render(build, model, messages).removeprefix(bos))


def _stops(model: Model, record: Manifest, after_reply: str) -> list[str]:
    """The source's stop tokens, and any other of llama.cpp's with which the template ends a reply."""
    named = record["checks"].get("special_tokens", {}).get("stop_tokens") or [model.token_text(model.eos)]
    texts = {n: model.piece(n).decode(errors="replace") for n in range(model.vocab_size) if model.stops(n)}
    return [text for n, text in texts.items() if text and (model.token_text(n) in named or text in after_reply)]


def _add_prompting(build: Build, model: Model, record: Manifest, lines: list[str], notes: list[str]) -> None:
    after_reply = ""
    if jinja := model.metadata("tokenizer.chat_template"):
        try:
            layout = _layout(build, model)
        except go_template.Inexpressible as reason:
            lines.append(f"REQUIRES {FIRST_WITH_JINJA}")
            notes.append(
                f"Use Ollama {FIRST_WITH_JINJA} or newer, which renders the file's own chat template. "
                f"An older one gets the prompts wrong, and no Go template could help: {reason}."
            )
        else:
            lines.append(f'TEMPLATE """{layout.go()}"""')
            after_reply = layout.assistant_to_user
            notes += layout.limits
            if "strftime_now" in jinja:
                notes.append("Any date in the template stays at the day when this file was made.")
            if "tools" in jinja or "think" in jinja:
                notes.append(f"Tool calls and thinking need Ollama {FIRST_WITH_JINJA} or newer. TEMPLATE has neither.")
    else:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
        notes.append("The model has no chat template, so a prompt reaches it as it is.")
    for stop in _stops(model, record, after_reply):
        if stop.isprintable() and '"' not in stop:  # a Modelfile has no escapes
            lines.append(f'PARAMETER stop "{stop}"')
        else:
            notes.append(f"The stop token {stop!r} cannot be written in a Modelfile; the GGUF itself names it.")


def compose(
    build: Build, model: Model, record: Manifest, adapter: str | None, projector: str | None = None
) -> Modelfile:
    """For the file of a published manifest."""
    lines, notes = [f"FROM ./{piece['file']}" for piece in record.get("parts", [record])], []
    if "parts" in record:
        notes.append(
            "A recent Ollama joins the parts itself. If yours cannot run them, join them with "
            "llama-gguf-split --merge, and name the result in a single FROM."
        )
    if projector:
        lines.append(f"FROM ./{projector}")
    if adapter:
        lines.append(f"ADAPTER ./{adapter}")
        notes.append("Recent versions of Ollama refuse a separate adapter. With those, use llama.cpp instead.")
    if not model.embeds:
        _add_prompting(build, model, record, lines, notes)
    return Modelfile(lines, notes)
