"""A model card as the Hub reads it: a header in YAML, and then Markdown."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from ggufmake import bounded_yaml, files
from ggufmake.errors import UserError

HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Card:
    header: dict[str, Any] = field(default_factory=dict)
    body: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        """For a file that the publisher wrote, in which a broken header is a mistake to report."""
        text, remedy = files.read_text(path), "Between the two lines of ---, write settings such as `license: mit`."
        if not (found := HEADER.match(text)):
            return cls({}, text.strip())
        try:
            header = yaml.load(found[1], bounded_yaml.Loader) or {}
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise UserError(f"The header of {path} is not YAML: {getattr(error, 'problem', error)}.", remedy) from None
        if not isinstance(header, dict):
            raise UserError(f"The header of {path} holds no settings.", remedy)
        return cls(header, text[found.end() :].strip())

    def __str__(self) -> str:
        return f"---\n{yaml.safe_dump(self.header, sort_keys=False, allow_unicode=True)}---\n\n{self.body}\n"
