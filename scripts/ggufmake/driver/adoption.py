"""Writes the records of files that have none: those of ggufmake 0.1, or of a folder that has lost models/records.

A manifest says all that its GGUF was made from. For the other files there is what they say of themselves, and
what Snakemake noted of the job that made them.
"""

import itertools
import json
import os
import re
import shlex
from base64 import urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ggufmake import config, digests, files, paths, records
from ggufmake.driver.step import Step
from ggufmake.errors import UserError
from ggufmake.hub import checksums
from ggufmake.llama.build import Build
from ggufmake.manifest import deciding
from ggufmake.records import Made, Record, Watched
lazy from ggufmake.stages.evaluate import passages
lazy from ggufmake.stages.imatrix import corpus, gathered

Json = dict[str, Any]
# What the evidence may lack, or hold in another form.
UNPROVEN = (OSError, UserError, KeyError, TypeError, ValueError)
# The first revision of every rule, which is what a file without a record has unless its manifest says otherwise.
FIRST_REVISION = 1


def _json(pattern: str | Path, model: str | None = None) -> Json:
    with suppress(*UNPROVEN):
        return dict(files.read_json(Path(str(pattern).format(model=model) if model else pattern)))
    return {}


def _job_that_made(output: str) -> Json:
    return _json(Path(".snakemake/metadata", urlsafe_b64encode(output.encode()).decode()))


def _tuned_manifests(model: str | None) -> list[Json]:
    found = (_json(path) for path in paths.GGUF.glob("*.json") if path.name.startswith(f"{model}-"))
    return [manifest for manifest in found if manifest.get("model") == model and "recipe" in manifest]


def _is_ours(step: Step, path: Path) -> bool:
    if path.suffix == ".gguf":
        return bool(_json(paths.manifest_of(path)).get("sha256") == digests.of(path))
    if path.suffix == ".json" and path.with_suffix(".gguf") == Path(step.outputs[0]):
        return "sha256" in _json(path)
    if step.rule == "corpus":
        uses = [_json(paths.IMATRIX_RECORD, step.model), *(tuned["inputs"] for tuned in _tuned_manifests(step.model))]
        if digests.of(path) in [use["corpus"]["sha256"] for use in uses if use]:
            return True
    if Path(step.log).with_suffix(".tsv").exists() or _job_that_made(str(path)):  # only a job that ends well has these
        return True
    if step.model is None:
        return step.rule != "test_llama_cpp"
    converted = records.load(paths.BASE.format(model=step.model))
    is_older_folder = bool(_json(paths.BASE_MANIFEST, step.model)) and (not converted or converted.adopted)
    return is_older_folder and step.rule != "corpus"


def claim(step: Step) -> Record | None:
    """Which of a step's outputs are ours, fresh or not."""
    first = Path(step.outputs[0])
    if not any(map(os.path.isfile, step.outputs)):
        return None
    outputs = {str(first): _absent("")}
    with suppress(*UNPROVEN):
        if step.rule == "publish":
            listed = {first.with_name(name): digest for name, digest in checksums.parse(files.read_text(first)).items()}
            ours = [path for path, digest in listed.items() if path.is_file() and digests.of(path) == digest]
            ours = [first, *ours] if any(path.suffix == ".json" for path in ours) else []
        else:
            ours = [path for path in map(Path, step.outputs) if path.is_file() and _is_ours(step, path)]
        base = _json(paths.BASE_MANIFEST, step.model) if step.rule == "corpus" and ours else None
        if base is not None and gathered.load(first, base.get("sha256", "")):
            ours.append(gathered.place(first))
        outputs |= {str(path): Made.of(path) for path in ours}
        model = _json(step.manifest).get("model", step.model) if step.manifest else step.model
        return Record(step.rule, model, outputs, None, adopted=True) if ours else None
    return None


def _absent(content: str) -> Made:
    """A file that has been deleted, of which only later files still tell."""
    return Made(-1, "", content, "")


def adopt(step: Step, claimed: Record | None, content: Callable[[str], str]) -> Record | None:
    """A full record, if the outputs are shown to come from the step's present inputs and settings."""
    with suppress(*UNPROVEN):
        traces = _Traces(step, content, claimed.outputs if claimed else {})
        if (claimed is None or claimed.model == step.model) and traces.holds():
            outputs = {path: _absent("") for path in step.outputs} | traces.outputs
            revision = _json(step.manifest).get("revisions", {}).get(step.rule) if step.manifest else None
            basis = replace(step.basis(content), revision=revision or FIRST_REVISION)
            basis = replace(basis, watched=basis.watched | traces.watched)
            return Record(step.rule, step.model, outputs, basis, adopted=True)
    return None


class _Traces:
    def __init__(self, step: Step, content: Callable[[str], str], claimed: dict[str, Made]) -> None:
        self._step, self._content, self._first = step, content, step.outputs[0]
        self.outputs = {path: made for path, made in claimed.items() if made.sha256}
        self.watched: dict[str, Watched] = {}
        self._base = _json(paths.BASE_MANIFEST, step.model)
        self._job = _job_that_made(self._first)

    def holds(self) -> bool:
        proofs: dict[tuple[str, ...], Callable[[], bool]] = {
            ("resolve_revision", "resolve_adapter"): self._commit,
            ("download", "download_adapter"): self._snapshot,
            ("pad_vocab",): self._vocabulary,
            ("convert", "projector", "convert_adapter", "quantize", "tune"): self._gguf,
            ("corpus",): self._corpus,
            ("imatrix",): self._imatrix,
            ("sensitivity", "recipe_options"): self._recipe_step,
            ("passages",): self._passages,
            ("memory",): self._memory,
            # It is quick to make again, and an older one may hold a private corpus.
            ("publish",): lambda: False,
        }
        proof = next((proof for rules, proof in proofs.items() if self._step.rule in rules), self._same_job)
        return proof()

    def _input(self, pattern: str) -> str:
        return self._content(pattern.format(model=self._step.model))

    def _has_content(self, content: str) -> bool:
        return self.outputs.setdefault(self._first, _absent(content)).content == content

    def _same_options(self, *names: str) -> bool:
        """True too where the job's command line is not known."""
        words = shlex.split(self._job.get("shellcmd") or "")
        given = dict(word.partition("=")[::2] for word in words if "=" in word) | dict(itertools.pairwise(words))
        wanted = {f"--{name}": self._step.arguments[name] for name in names if name in self._step.arguments}
        return all(_parsed(given[name]) == _parsed(value) for name, value in wanted.items() if name in given)

    def _same_job(self) -> bool:
        """Snakemake noted the digests of the job's small inputs. Manifests among them stand for the large ones."""
        noted = self._job["input_checksums"]
        now = filter(os.path.exists, (*self._step.inputs, *self._step.means))
        return (
            self._first in self.outputs
            and {*self._step.inputs} <= {*self._job["input"], *self._step.origins.values(), *_manifests(self._step)}
            and all(
                noted[path] == f"sha256:{digests.of(Path(path))}"
                for path in now
                if path in noted and "/llama.cpp/" not in path
            )
            and self._same_options(*self._step.arguments)
        )

    def _provenance(self) -> Json:
        """What a snapshot or, failing that, a manifest says of the source."""
        is_adapter, model = "adapter" in self._step.rule, self._step.model
        if snapshot := _json(paths.ADAPTER_SNAPSHOT if is_adapter else paths.SNAPSHOT, model):
            return snapshot | {"files": snapshot["sha256"]}
        if is_adapter:
            return dict(self._base.get("adapter") or _json(paths.LORA_MANIFEST, model)["adapter"])
        return dict(self._base["source"])

    def _commit(self) -> bool:
        found, revision = _json(self._first) or self._provenance(), self._step.settings["revision"]
        is_another_commit = re.fullmatch("[0-9a-f]{7,}", revision) and not found["commit"].startswith(revision)
        return (
            found["source"] == self._step.settings["source"]
            and bool(found["commit"] and not is_another_commit)
            and self._same_options("revision")
            and self._has_content(found["commit"])
        )

    def _snapshot(self) -> bool:
        found, commits = self._provenance(), [self._content(path) for path in self._step.inputs]
        if folder := self._step.watched.get("source"):
            self.watched["source"] = Watched(folder, found["files"])
        return (
            str(Path(found["source"])) == self._step.settings["source"]
            and found["commit"] == (commits[0] if commits else None)
            and self._has_content(files.digest(found["files"]))
        )

    def _same_sources(self, manifest: Json, *kinds: str) -> bool:
        recorded = [files.digest(manifest[kind]["files"]) for kind in kinds if kind in manifest]
        return recorded == [self._content(path) for path in self._step.inputs if path.endswith("snapshot.json")]

    def _vocabulary(self) -> bool:
        """A later vocabulary may lie beside the manifest of a conversion that then failed."""
        is_later = bool(self._job and self._first in self.outputs) and not self._same_job()
        return self._same_sources(self._base, "source", "adapter") and not is_later

    def _gguf(self) -> bool:
        step = self._step
        manifest = files.read_json(paths.manifest_of(Path(self._first)))
        inputs, build = manifest.get("inputs", {}), Build.parse(step.arguments["llama_cpp"])
        if not self._has_content(manifest["sha256"]) or deciding(manifest["llama_cpp"]) != deciding(build.identity()):
            return False
        if step.rule in ("convert", "projector"):
            same_settings = _set_only(manifest["settings"]) == _set_only(_parsed(step.arguments["settings"]))
            return same_settings and self._same_sources(manifest, "source", "adapter")
        if inputs["unquantized"]["sha256"] != self._input(paths.BASE):
            return False
        if step.rule == "convert_adapter":
            return self._same_sources(manifest, "adapter")
        if step.rule == "tune":
            recipe = {key: manifest["recipe"][key] for key in config.Recipe.model_fields}
            return recipe == _parsed(step.arguments["recipe"]) and inputs["corpus"]["sha256"] == self._input(
                paths.CORPUS
            )
        if json.dumps(manifest.get("variant")) != json.dumps(_parsed(step.arguments["variant"])):  # pins have an order
            return False
        imatrix = None
        if own := step.watched.get("imatrix"):
            imatrix = {"file": Path(own).name, "sha256": digests.of(Path(own))}
        elif (ours := paths.IMATRIX.format(model=step.model)) in step.inputs:
            imatrix = {"file": Path(ours).name, "sha256": self._content(ours)}
        return bool(
            inputs["imatrix"] == imatrix and deciding(inputs["quantizer"]) == deciding(build.quantizer_identity())
        )

    def _uses(self, kind: str) -> list[str]:
        """The digests of the corpora or imatrices that have served for the present unquantized file."""
        found = (_json(path).get("inputs") or {} for path in paths.GGUF.glob("*.json"))
        current = (inputs for inputs in found if inputs.get("unquantized", {}).get("sha256") == self._input(paths.BASE))
        return [inputs[kind]["sha256"] for inputs in current if inputs.get(kind)]

    def _corpus(self) -> bool:
        measured, file = _json(paths.IMATRIX_RECORD, self._step.model), Path(self._first)
        used = self._uses("corpus")
        if measured.get("sha256") in self._uses("imatrix"):
            used.append(measured["corpus"]["sha256"])
        if not (any(map(self._has_content, used)) or self._same_job()):
            return False
        location, tokens = self._step.arguments["location"], int(self._step.arguments["tokens"])
        if not file.exists():
            return self._same_options("location", "tokens") and (bool(self._job) or not location)
        if not location:
            return self._same_options("location", "tokens") and corpus.is_self_written(file.read_bytes().decode())
        base, build = Path(paths.BASE.format(model=self._step.model)), Build.parse(self._step.arguments["llama_cpp"])
        return file.read_bytes().decode() == corpus.compose(build, base, location, tokens)

    def _imatrix(self) -> bool:
        if not (measured := _json(self._step.outputs[1])):  # only the files that it served still tell of it
            return any(map(self._has_content, self._uses("imatrix")))
        return (
            measured["corpus"]["sha256"] == self._input(paths.CORPUS)
            and self._has_content(measured["sha256"])
            and (measured["sha256"] in self._uses("imatrix") or self._same_job())
        )

    def _recipe_step(self) -> bool:
        """A tuned file of the present inputs shows that the steps before it had them too."""
        for tuned in _tuned_manifests(self._step.model):
            if tuned["inputs"]["unquantized"]["sha256"] != self._input(paths.BASE):
                continue
            if self._step.rule == "sensitivity":
                if tuned["inputs"]["corpus"]["sha256"] == self._input(paths.CORPUS):
                    return not self._job or self._first not in self.outputs or self._same_job()
            elif Path(self._first).name == f"{Path(tuned['file']).stem}.options.json":
                is_same = _parsed(self._step.arguments["recipe"]).items() <= tuned["recipe"].items()
                return is_same and self._same_options("recipe")
        return self._step.rule == "sensitivity" and self._same_job()

    def _passages(self) -> bool:
        arguments, base = self._step.arguments, Path(paths.BASE.format(model=self._step.model))
        if not self._same_job() or not arguments["location"]:
            return self._same_job()
        build, effort = Build.parse(arguments["llama_cpp"]), float(arguments["effort"])
        return _json(self._first) == passages.compose(build, base, arguments["location"], effort)

    def _memory(self) -> bool:
        return _json(paths.REPORT_DATA, self._step.model)["unquantized"]["sha256"] == self._input(paths.BASE) and (
            self._same_job()
        )


def _manifests(step: Step) -> list[str]:
    """Older rules read the manifest beside a GGUF without declaring it."""
    return [path for path in step.inputs if Path(path).parent == paths.GGUF and path.endswith(".json")]


def _set_only(settings: Json) -> Json:
    """An older manifest lacks the newer settings, which are off by default."""
    return {key: value for key, value in settings.items() if value}


def _parsed(argument: str) -> Any:
    with suppress(ValueError):
        return json.loads(argument)
    return argument
