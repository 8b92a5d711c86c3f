"""What the publish rule asks of the config."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from ggufmake import digests, paths, records
from ggufmake.config import HUB_ID, Config
from ggufmake.driver import adoption
from ggufmake.driver.disk import ROUGH_BITS
from ggufmake.driver.plan import Wildcards
from ggufmake.driver.step import Param, Step
from ggufmake.errors import UserError, ending_the_run

LONGEST_FILE_NAME = 255


def repository(model: str, name: str | None) -> str:
    if not name or "/" not in name or not HUB_ID.fullmatch(name):
        raise UserError(
            f"{name} is not the name of a repository." if name else f"{model} has nowhere to go.",
            "Set `publish_to: OWNER/NAME` in the model's entry, or pass --to OWNER/NAME.",
        )
    return str(name)


class Publishing:
    def __init__(self, config: Config, targets: Iterable[str]) -> None:
        self._config, self._targets = config, [Path(target).absolute() for target in targets]

    def quants(self, wildcards: Wildcards) -> Param:
        return Param(json.dumps(quants := self._config.quants_of(wildcards.model)), quants)

    def usual_bits(self, wildcards: Wildcards) -> Param:
        """Of each configured type but a recipe. A variant counts as the type that it starts from."""
        variants = {quant: self._config.variant(quant) for quant in self._config.quants_of(wildcards.model)}
        stock = {quant: variant.start if variant else quant for quant, variant in variants.items()}
        return Param(json.dumps({quant: ROUGH_BITS[start] for quant, start in stock.items() if start in ROUGH_BITS}))

    def unquantized(self, wildcards: Wildcards) -> list[str]:
        is_shipped = self._config.models[wildcards.model].publish_unquantized
        return [pattern.format(model=wildcards.model) for pattern in (paths.BASE, paths.BASE_MANIFEST) if is_shipped]

    def report(self, wildcards: Wildcards) -> list[str]:
        """A report that exists, or that this run asks for, is brought up to date for the card. No other is made."""
        patterns = (paths.REPORT_DATA, paths.REPORT, paths.REPORT_TEXT)
        outputs = [Path(pattern.format(model=wildcards.model)) for pattern in patterns]
        is_wanted = any(path.exists() or path.absolute() in self._targets for path in outputs)
        return [str(outputs[0])] if is_wanted else []

    @ending_the_run()
    def repository(self, wildcards: Wildcards) -> Param:
        name = self._config.models[wildcards.model].publish_to
        return Param(repository(wildcards.model, name), name) if name else Param("")

    @ending_the_run()
    def card_text(self, wildcards: Wildcards) -> Param:
        path = self._config.models[wildcards.model].card_text
        if path and ("\n" in path or len(Path(path).name.encode()) > LONGEST_FILE_NAME):
            remedy = "Put the words in a Markdown file, and give its path."
            raise UserError(f"The `card_text` of {wildcards.model} is not the name of a file.", remedy)
        return Param(path, watches=path) if path else Param("")

    def calibration(self, wildcards: Wildcards) -> list[str]:
        """The corpus and the imatrix that we made for the configured types."""
        model, quants = wildcards.model, self._config.quants_of(wildcards.model)
        patterns = []
        if any(self._config.makes_imatrix(model, quant) for quant in quants):
            patterns = [paths.CORPUS, paths.IMATRIX]
        elif self._config.models[model].recipes.keys() & quants:
            patterns = [paths.CORPUS]
        return [pattern.format(model=model) for pattern in patterns]

    def evaluations(self, wildcards: Wildcards) -> Param:
        """Without a report they are no inputs: the next run picks up a new one, and a missing one is not made."""
        model = wildcards.model
        if self.report(wildcards):
            return Param("")
        found = (Path(paths.EVALUATION.format(model=model, quant=quant)) for quant in self._config.quants_of(model))
        return Param("", [digests.of(path) for path in found if path.exists()])

    def edited(self, name: str) -> Callable[[Wildcards], Param]:
        """A file in the folder that the publisher has written or edited, and that stands in for ours."""

        def find(wildcards: Wildcards) -> Param:
            listing = paths.PUBLISH_CHECKSUMS.format(model=wildcards.model)
            path = Path(listing).with_name(name)
            record = records.load(listing) or adoption.claim(Step("publish", {"model": wildcards.model}, [listing]))
            is_ours = record and record.state(str(path)) is records.State.WHOLE
            is_theirs = not is_ours and path.is_file() and path.stat().st_size
            return Param(str(path), watches=str(path)) if is_theirs else Param("")

        return find
