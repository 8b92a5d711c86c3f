"""Decides by content which steps must run, and decides again whenever one of them ends.

A step behind one that must run only waits. If that one gives the same bytes again, the waiting step never runs.
A missing file is made again only if it was asked for, or if a step that must run reads it.
"""

import enum
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ggufmake import files, manifest, paths, records
from ggufmake.driver import adoption, projectors
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.manifest import Manifest
from ggufmake.records import Basis, Made, Record, State, Watched
from ggufmake.source import selection
from ggufmake.source.snapshot import Snapshot
from ggufmake.text import texts

# To ask for one of these is to ask for the files that it covers.
GATHERING_RULES = ("summarize_model", "summarize_file", "report", "publish")
CONDITION = "if its inputs come out differently, as "
SETTING_NAMES = {
    "settings": "model's settings", "llama_cpp": "llama.cpp", "location": "text", "tokens": "calibration tokens",
}  # fmt: skip
INPUT_NAMES = {
    ".snapshot.json": "the source", ".revision.json": "the source's commit",
    ".adapter-snapshot.json": "the adapter", ".adapter-revision.json": "the adapter's commit",
}  # fmt: skip


class Need(enum.Enum):
    RUN = enum.auto()
    WAIT = enum.auto()


@dataclass(frozen=True)
class Verdict:
    need: Need
    reason: str


def _is_unchanged(then: Watched | None, now: Watched | None) -> bool:
    """To delete a text, a source or just its weights changes nothing that was made from them."""
    if not then or not now:
        return then == now
    is_emptied = not any(map(selection.is_weights, now.files)) and now.files.items() <= then.files.items()
    return now.files == then.files or (is_emptied and now.path == then.path)


def _changes(then: Basis, now: Basis) -> Iterator[str]:
    for name in dict.fromkeys([*now.settings, *then.settings, *now.watched, *then.watched]):
        same_content = _is_unchanged(then.watched.get(name), now.watched.get(name))
        if then.settings.get(name) != now.settings.get(name) or not same_content:
            yield f"the {SETTING_NAMES.get(name, name.replace('_', ' '))}"
    if list(then.inputs) != list(now.inputs):
        yield "the files that it is made from"
    for path in (path for path, content in now.inputs.items() if then.inputs.get(path, content) != content):
        yield next((name for ending, name in INPUT_NAMES.items() if path.endswith(ending)), path)


def _files_of(steps: Iterable[Step]) -> set[str]:
    return {path for step in steps for path in (*step.inputs, *step.means, *step.outputs)}


class Freshness:
    def __init__(self, steps: list[Step], asked: Collection[str], forced: Collection[Step], may_write: bool) -> None:
        """`steps` come in an order in which they could run. `asked` are the files that the user wants."""
        self._steps, self._asked, self._forced, self._may_write = steps, asked, {*forced}, may_write
        self._makers = {path: step for step in steps for path in step.outputs}
        self._records = {step: records.load(step.outputs[0]) or self._keep(adoption.claim(step)) for step in steps}
        self._verdicts: dict[Step, Verdict | None] = {}
        self._finished: set[Step] = set()
        self._state = cache(self._find_state)
        self._pruning = projectors.Pruning(steps, asked)
        self._needless = self._pruning.apply()
        self.pending = self._plan()

    def finish(self, step: Step) -> None:
        self._finished.add(step)
        self._records[step] = records.load(step.outputs[0])
        affected = {step}
        if step.rule == "download":
            self._needless = self._pruning.apply()
        for later in self._steps:
            if later is step or not affected.isdisjoint(self._before(later)):
                affected.add(later)
                self._verdicts.pop(later, None)
        self.pending = self._plan()

    def needed(self) -> set[str]:
        """The files that a step may yet read or write."""
        unsettled, over = set(self.pending), self._finished | self._needless
        for step in self._steps:  # a file that is made again may come out differently
            if step not in over and not unsettled.isdisjoint(self._before(step)):
                unsettled.add(step)
        return _files_of(unsettled)

    def served(self) -> list[tuple[Step, str]]:
        """The files that this run has made or read and is done with, unless they were asked for."""
        done_with = _files_of(self._finished) - self.needed() - {*self._asked}
        return [(self._makers[path], path) for path in sorted(done_with)]

    def why_stale(self, path: str) -> str | None:
        step = self._makers[path]
        covered = self._before(step) if step.rule in GATHERING_RULES else []
        return next((self.pending[each].reason for each in (step, *covered) if each in self.pending), None)

    def failures(self) -> dict[Step, str]:
        """The cause for each step whose last attempt, on the inputs that it has now, failed."""
        settled = (step for step in self._steps if not any(self._verdicts[before] for before in self._before(step)))
        return {step: cause for step in settled if (cause := step.failure(self._content))}

    def _keep(self, record: Record | None) -> Record | None:
        if record and self._may_write:
            records.save(record)
        return record

    def _before(self, step: Step) -> list[Step]:
        return [self._makers[path] for path in (*step.inputs, *step.origins.values())]

    def _content(self, path: str) -> str:
        record = self._records[self._makers[path]]
        return record.outputs[path].content if record and path in record.outputs else ""

    def _find_state(self, step: Step, path: str) -> State:
        record = self._records[step]
        return record.state(path) if record else records.state(None, Path(path))

    def _all_outputs(self, step: Step) -> list[str]:
        record = self._records[step]
        return list(dict.fromkeys([*step.outputs, *(record.outputs if record else ())]))

    def _judge(self, step: Step) -> Verdict | None:
        """Whether the step's result would change, whatever has become of its files."""
        if step in self._finished or step in self._needless:
            return None
        if step in self._forced:
            return Verdict(Need.RUN, "it was forced")
        record = self._records[step]
        upstream = next(filter(None, (self._verdicts[earlier] for earlier in self._before(step))), None)
        waiting = Verdict(Need.WAIT, upstream.reason) if upstream else None
        if not record or not record.basis:
            if waiting:
                return waiting
            if not (record := self._keep(adoption.adopt(step, record, self._content))):
                return Verdict(Need.RUN, "nothing shows that it is up to date" if self._records[step] else "not built")
            self._records[step] = record
        then, now = record.basis, step.basis(self._content)
        assert then
        if (record.rule, record.model) != (step.rule, step.model):
            return Verdict(Need.RUN, "it was made by another step")
        if then.revision < now.revision:
            return Verdict(Need.RUN, f"this ggufmake corrects the {step.rule} step")
        if waiting:  # its inputs may yet come out as they were
            now = replace(now, inputs={path: then.inputs.get(path, "") for path in now.inputs})
        if changes := list(_changes(then, now)):
            return Verdict(Need.RUN, f"changed: {', '.join(changes)}")
        return waiting or self._relabel(step, record)

    def _relabel(self, step: Step, record: Record) -> Verdict | None:
        """The same bytes may now come from a source that has moved, or has a new README. Only the manifest changes."""
        made = {path: self._records[self._makers[path]] for path in step.origins.values()}
        origins = {path: other.outputs[path].sha256 for path, other in made.items() if other and path in other.outputs}
        if not step.manifest or origins == record.origins:
            return None
        needed = [(step, str(step.manifest)), *((self._makers[path], path) for path in origins)]
        if any(self._find_state(*file) is not State.WHOLE for file in needed):
            return None
        old = manifest.load(step.manifest)
        new = _relabelled(old, step.origins)
        if new == old:
            self._records[step] = self._keep(replace(record, origins=origins))
        elif not self._may_write:
            return Verdict(Need.RUN, "its manifest names an older source")
        else:
            staged = paths.SCRATCH / "relabelled" / step.manifest.name
            files.write_json(staged, new)
            outputs = record.outputs | {str(step.manifest): Made.of(staged)}
            self._records[step] = relabelled = replace(record, outputs=outputs, origins=origins)
            records.commit(relabelled, staged.parent)
            self._state.cache_clear()
        return None

    def _lack(self, step: Step, wanted: Iterable[str], read: Collection[str]) -> Verdict | None:
        """Whether a file that is wanted is not as the step left it."""
        for path in wanted:
            if (state := self._state(step, path)) is not State.WHOLE:
                return Verdict(Need.RUN, f"{path} {state.value}")
            if path in read and path.endswith("snapshot.json") and not _has_its_files(path):
                return Verdict(Need.RUN, "the source's files are needed again")
        return None

    def _plan(self) -> dict[Step, Verdict]:
        for step in self._steps:
            if step not in self._verdicts:
                self._verdicts[step] = self._judge(step)
        asked = {path for target in self._asked for path in self._all_outputs(self._makers[target])}
        read: set[str] = set()
        relevant = {self._makers[path] for path in self._asked} | (self._forced - self._needless)
        pending = {}
        for step in reversed(self._steps):
            if step not in relevant:
                continue
            wanted = [path for path in self._all_outputs(step) if path in asked or path in read]
            verdict = self._verdicts[step]
            if step not in self._finished and (lack := self._lack(step, wanted, read)):
                verdict = Verdict(Need.RUN, verdict.reason) if verdict and self._records[step] else lack
            relevant.update(self._before(step))
            if step.rule in GATHERING_RULES and asked.intersection(wanted):
                asked.update(path for given in step.inputs for path in self._all_outputs(self._makers[given]))
            if verdict:
                pending[step] = verdict
                if verdict.need is Need.RUN:
                    read.update(step.inputs, step.means)
                    relevant.update(self._makers[path] for path in step.means)
        return pending

    def refuse_what_cannot_run(self) -> None:
        """At the start, so that no costly step comes before the refusal."""
        sources = {Path(path).resolve() for step in self._steps for path in step.watched.values()}
        in_the_way = []
        for step, verdict in self.pending.items():
            record, output = self._records[step], Path(step.outputs[0])
            if record and record.model != step.model and output.exists():
                raise UserError(
                    f"{output} belongs to the model {record.model}, and {step.model} would overwrite it.",
                    "Give one of them another name, or delete that file and its manifest.",
                )
            if output.parent.resolve() in sources:
                raise UserError(f"{output} would be written into a source folder.", "Move the source elsewhere.")
            for name, path in step.watched.items():
                if verdict.need is Need.RUN and name != "source" and not Path(path).is_file():
                    remedy = texts.FORMS if name == "location" else "Check its path."
                    raise UserError(f"The {SETTING_NAMES.get(name, name)} {path} is not a file.", remedy)
            found = ((path, self._state(step, path)) for path in self._all_outputs(step))
            in_the_way += [
                (path, state) for path, state in found if state.is_the_users and path not in step.watched.values()
            ]
        if in_the_way:
            raise records.refusal(in_the_way)


def _relabelled(old: Manifest, origins: dict[str, str]) -> Manifest:
    new = old.copy()
    if "origin" in origins:
        origin = manifest.load(Path(origins["origin"]))
        new = {**new, **manifest.lineage(origin)}
        if "quantized" in old["checks"]:
            new["checks"] = origin["checks"] | {"quantized": old["checks"]["quantized"]}
    if "snapshot" in origins:
        new["source"] = Snapshot.read(Path(origins["snapshot"])).provenance()
    if "adapter" in origins:
        new["adapter"] = {**new["adapter"], **Snapshot.read(Path(origins["adapter"])).provenance()}
    return new


def _has_its_files(snapshot: str) -> bool:
    with suppress(UserError):
        return bool(Snapshot.load(Path(snapshot)))
    return False
