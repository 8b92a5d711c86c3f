"""A base model's snapshot as a merged adapter leaves it: with the tokenizer and template that it was trained with."""

import re
from dataclasses import dataclass
from pathlib import Path

from ggufmake.manifest import Provenance
from ggufmake.source.snapshot import Snapshot

VOCABULARY = re.compile(r"(tokenizer|vocab)\.json|vocab\.txt|.*\.model")
TOKENIZER = re.compile(
    rf"{VOCABULARY.pattern}|merges\.txt|(tokenizer_config|added_tokens|special_tokens_map|chat_template)\.json|.*\.jinja"
)


@dataclass(frozen=True)
class _Finetuned(Snapshot):
    base: Snapshot
    adapter: Snapshot

    def path(self, name: str) -> Path:
        return (self.adapter if name in _brought(self.adapter) else self.base).path(name)

    def provenance(self) -> Provenance:
        return self.base.provenance()


def _brought(adapter: Snapshot) -> list[str]:
    return [name for name in adapter.sha256 if TOKENIZER.fullmatch(name) or name == "generation_config.json"]


def load(snapshot: Path, adapters: list[Path]) -> tuple[Snapshot, Snapshot | None]:
    """The source to convert, and the adapter to merge into it, if there is one."""
    base, adapter = Snapshot.load(snapshot), Snapshot.load(adapters[0]) if adapters else None
    return combined(base, adapter), adapter


def combined(base: Snapshot, adapter: Snapshot | None) -> Snapshot:
    if not adapter:
        return base
    whole = any(VOCABULARY.fullmatch(name) for name in adapter.sha256)  # two tokenizers' files must not be mixed
    names = {name: digest for name, digest in base.sha256.items() if not (whole and TOKENIZER.fullmatch(name))}
    names |= {name: adapter.sha256[name] for name in _brought(adapter)}
    return _Finetuned(base.source, base.commit, base.folder, base.weights, names, base, adapter)
