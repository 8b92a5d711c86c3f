"""The one exception for problems that a user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Printed once, as a cause and a remedy, with no traceback."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")


def nearest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a misspelling."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {by_lower_case[close[0]]}?"
    return f"Choose from: {', '.join(by_lower_case.values())}."
