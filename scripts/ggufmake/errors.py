"""The one exception for problems that a user can fix."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

ERROR_PREFIX = "ggufmake error: "
NEAR = 0.75


class UserError(Exception):
    """Printed once, as a cause and a remedy, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")


@contextmanager
def ending_the_run() -> Iterator[None]:
    """Exits with just the message of a UserError, which Python or Snakemake would wrap in a traceback."""
    try:
        yield
    except UserError as error:
        sys.exit(f"{ERROR_PREFIX}{error}")


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def near(word: str, choices: Iterable[str]) -> str | None:
    """The choice that a word plainly stands for: it is mistyped, or cut short."""
    plain = {re.sub(r"[\W_]", "", choice.lower()): choice for choice in choices}
    typed = re.sub(r"[\W_]", "", word.lower())
    if best := max(plain, key=partial(_likeness, typed), default=None):
        # An ending that many choices share, such as ForCausalLM, makes none of them near.
        endings = (typed[start:] for start in range(1, len(typed) - 3) if best.endswith(typed[start:]))
        shared = next((ending for ending in endings if sum(each.endswith(ending) for each in plain) > 2), "")
        if _likeness(typed.removesuffix(shared), best.removesuffix(shared)) >= NEAR:
            return plain[best]
    longer = [choice for each, choice in plain.items() if len(typed) > 3 and each.startswith(typed)]
    return longer[0] if len(longer) == 1 else None


def nearest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a misspelling."""
    found = near(word, choices := list(choices))
    return f"Did you mean {found}?" if found else f"Choose from: {', '.join(choices)}."
