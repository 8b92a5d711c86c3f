"""Whether a source also takes pictures or sound, for which llama.cpp needs a second file: the projector."""

import re
from collections.abc import Collection
from typing import Any

from ggufmake.errors import UserError
from ggufmake.llama import abilities
from ggufmake.llama.tree import ANOTHER_TREE, Tree
from ggufmake.source.selection import PROCESSOR_FILES

TOWER_CONFIGS = {
    "vision": ("vision_config", "vision_encoder", "visual"),
    "audio": ("audio_config", "whisper_config", "sound_config"),
}
TOWER_TENSOR = re.compile("vision|visual|audio|projector|connector")
TEXT_ONLY = "To build only the language part, set `text_only: true` in the model's entry, or pass --text-only."


def of(config: dict[str, Any]) -> list[str]:
    parts = config | (config.get("thinker_config") or {})
    if "speech" in str(config.get("model_type")):
        parts = {"audio_config": config.get("encoder_config")} | parts
    return [sense for sense, keys in TOWER_CONFIGS.items() if any(parts.get(key) for key in keys)]


def processor_files(tree: Tree, source: str, config: dict[str, Any], names: Collection[str]) -> list[str]:
    """Those that a projector is made from. A source that needs one and cannot have it is refused."""
    if not (senses := " and ".join(of(config))):
        return []
    declared = [
        name for part in (config, config.get("vision_config") or {}) for name in part.get("architectures") or ()
    ]
    if not {*declared} & {*abilities.architectures(tree, abilities.PROJECTORS)}:
        raise UserError(
            f"{source} has a {senses} part, and {tree.title} has no projector for {next(iter(declared), 'it')}.",
            f"{TEXT_ONLY} Or: {ANOTHER_TREE}",
        )
    if not (found := [name for name in PROCESSOR_FILES if name in names]):
        raise UserError(
            f"{source} has a {senses} part, but no {' or '.join(PROCESSOR_FILES)} to say how its input is prepared.",
            f"Copy that file from the base model. {TEXT_ONLY}",
        )
    return found
