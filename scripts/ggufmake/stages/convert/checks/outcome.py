"""The results of checks, as a manifest records them."""

from collections.abc import Callable, Collection

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.manifest import Check
from ggufmake.source.senses import TEXT_ONLY, TOWER_CONFIGS
from ggufmake.source.support import NO_REFERENCE


class Failure(UserError):
    """A difference from the source, which the config may accept by the check's name."""


class NotRun(Exception):
    """A check that cannot be made for this model, with the reason."""


class NoReference(NotRun):
    """Nothing can say what the source computes, so the file is named only if the config accepts that."""


class Outcomes:
    def __init__(self, model: str, accepted: Collection[str]) -> None:
        self._model, self._accepted = model, accepted
        self.results: dict[str, Check] = {}

    def run(self, name: str, check: Callable[[], Check]) -> None:
        try:
            self.results[name] = {"result": "passed", **check()}
        except NotRun as reason:
            waiver = name if name in TOWER_CONFIGS else "logits"
            if isinstance(reason, NoReference) and waiver not in self._accepted:
                unproved = f"Build it unproved, with `accept: [{name}]`. {TEXT_ONLY}"
                remedy = unproved if name in TOWER_CONFIGS else NO_REFERENCE
                raise UserError(f"The file of {self._model} could not be proved right: {reason}.", remedy) from None
            self.results[name] = {"result": "not run", "reason": str(reason)}
            console.say(f"{self._model}: the {name} check did not run: {reason}")
        except Failure as failure:
            # Logits that differ from the start differ further on too.
            if name not in self._accepted and not (name == "positions" and "logits" in self._accepted):
                raise UserError(str(failure), f"To build it anyway, add `accept: [{name}]` to the model.") from None
            self.results[name] = {"result": "failed, and accepted in the config", "reason": str(failure)}
