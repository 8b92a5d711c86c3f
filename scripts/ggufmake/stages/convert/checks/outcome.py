"""The results of checks, as a manifest records them."""

from collections.abc import Callable, Collection

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.manifest import Check


class Failure(UserError):
    """A difference from the source, which the config may accept by the check's name."""


class NotRun(Exception):
    """A check that cannot be made for this model, with the reason."""


class Outcomes:
    def __init__(self, model: str, accepted: Collection[str]) -> None:
        self._model, self._accepted = model, accepted
        self.results: dict[str, Check] = {}

    def run(self, name: str, check: Callable[[], Check]) -> None:
        try:
            self.results[name] = {"result": "passed", **check()}
        except NotRun as reason:
            self.results[name] = {"result": "not run", "reason": str(reason)}
            console.say(f"{self._model}: the {name} check did not run: {reason}")
        except Failure as failure:
            if name not in self._accepted:
                raise UserError(str(failure), f"To build it anyway, add `accept: [{name}]` to the model.") from None
            self.results[name] = {"result": "failed, and accepted in the config", "reason": str(failure)}
