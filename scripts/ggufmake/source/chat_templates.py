"""A source's chat templates."""

from pathlib import Path

from ggufmake import files
from ggufmake.source.snapshot import Snapshot

REPLACE = "Give the model's entry a `chat_template` that works."


def read(snapshot: Snapshot, configured: str | None) -> dict[str, str]:
    """The source's templates by name, from whichever file transformers would read."""
    stored = snapshot.json("tokenizer_config.json").get("chat_template")
    stored = stored or snapshot.json("chat_template.json").get("chat_template")
    found = {entry["name"]: entry["template"] for entry in stored} if isinstance(stored, list) else {"default": stored}
    if snapshot.has("chat_template.jinja"):
        names = {Path(name).stem: name for name in snapshot.sha256 if name.startswith("additional_chat_templates/")}
        names["default"] = "chat_template.jinja"
        found = {name: files.read_text(snapshot.path(file)) for name, file in names.items()}
    if configured:
        found = {"default": configured}
    return {name: text for name, text in sorted(found.items()) if text}
