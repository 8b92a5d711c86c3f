"""The one exception for problems that a user can fix."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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
        sys.exit(f"ggufmake error: {error}")


def nearest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a misspelling."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {by_lower_case[close[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
