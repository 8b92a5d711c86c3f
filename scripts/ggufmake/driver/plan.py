"""What the rules ask of the config: each job's inputs and settings."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from ggufmake import digests, manifest, paths, records
from ggufmake.config import Adapter, Prompt, Recipe, Source, Variant
from ggufmake.driver import projectors
from ggufmake.driver.configuring import RunConfig
from ggufmake.driver.step import Param
from ggufmake.errors import UserError, ending_the_run
from ggufmake.records import State

Wildcards = Any


def _settings(section: BaseModel, *keys: str) -> Param:
    """Defaults are left out of the record, so that a new setting makes nothing stale."""
    include = {*keys} or None
    return Param(section.model_dump_json(include=include), section.model_dump(include=include, exclude_defaults=True))


def _with_ordered_pins(section: Recipe | Variant) -> Param:
    """Of two pins that match a tensor the first wins, so their order counts."""
    param = _settings(section)
    return Param(param.argument, param.value | {"pin": [list(pin) for pin in section.pin.items()]})


@ending_the_run()
def _with_media_by_content(prompt: Prompt) -> dict[str, Any]:
    settings = _settings(prompt).value
    for key in settings.keys() & {"image", "audio"}:
        if not Path(settings[key]).is_file():
            raise UserError(f"A prompt's {key}, {settings[key]}, is not a file.", "Check its path.")
        settings[key] = digests.of(Path(settings[key]))
    return dict(settings)


class Plan:
    def __init__(self, config: RunConfig, forces_targets: bool = False, is_cluster_job: bool = False) -> None:
        self.config, self._forces_targets, self._is_cluster_job = config, forces_targets, is_cluster_job
        self.model_pattern = "|".join(map(re.escape, config.models))
        recipes = sorted(map(re.escape, config.recipe_names))
        self.type_pattern = f"(?i:{'|'.join(map(re.escape, config.types.files))})"
        self.recipe_pattern = f"(?i:{'|'.join(recipes or ['(?!)'])})"
        self.quant_pattern = f"(?:{self.type_pattern}|{self.recipe_pattern})"
        self.llama_cpp = Param(replace(config.build, path=None).argument, manifest.deciding(config.build.identity()))
        # For a step that consults the tree, and whose result is the same with any.
        self.llama_cpp_as_means = Param(self.llama_cpp.argument)

    def default_targets(self) -> list[str]:
        targets = []
        for model, entry in self.config.models.items():
            if entry.by_default and (quants := self.config.quants_of(model)):
                patterns = [paths.SUMMARY] if self.config.small_disk else [paths.SUMMARY, paths.BASE]
                patterns += [paths.IMATRIX] if any(self.config.makes_imatrix(model, quant) for quant in quants) else []
                targets += [pattern.format(model=model) for pattern in patterns]
        return targets

    @cached_property
    @ending_the_run()
    def _quantizing_llama_cpp(self) -> Param:
        return Param(self.config.build.argument, manifest.deciding(self.config.build.quantizer_identity()))

    def quantizing_llama_cpp(self, _: Wildcards) -> Param:
        return self._quantizing_llama_cpp

    def setting(self, key: str) -> Callable[[Wildcards], Any]:
        return lambda wildcards: getattr(self.config.models[wildcards.model], key)

    def conversion_settings(self, wildcards: Wildcards) -> Param:
        return _settings(self.config.models[wildcards.model], *manifest.ConversionSettings.__annotations__)

    def reference(self, wildcards: Wildcards) -> Param:
        """What the logits may be compared with. Only a repository's own code changes what is downloaded."""
        entry = self.config.models[wildcards.model]
        if entry.trust_remote_code:
            return Param("own code", "own code")
        return Param("optional" if "logits" in entry.accept else "built in")

    def text_only(self, wildcards: Wildcards) -> Param:
        return Param("true", True) if self.config.models[wildcards.model].text_only else Param("false")

    def projector(self, wildcards: Wildcards) -> list[str]:
        """Every model is taken to have one, until projectors.py finds otherwise."""
        entry = self.config.models[wildcards.model]
        if entry.is_gguf or entry.text_only or (self._is_cluster_job and not projectors.has_one(wildcards.model)):
            return []
        return [pattern.format(model=wildcards.model) for pattern in (paths.PROJECTOR, paths.PROJECTOR_MANIFEST)]

    def projector_settings(self, wildcards: Wildcards) -> Param:
        entry = self.config.models[wildcards.model]
        return Param(self.conversion_settings(wildcards).argument, _settings(entry, "accept", "anonymous").value)

    def pattern_of_models(self, from_gguf: bool) -> str:
        names = [name for name, entry in self.config.models.items() if entry.is_gguf == from_gguf]
        return "|".join(map(re.escape, names)) or "(?!)"

    def prompts(self, wildcards: Wildcards) -> Param:
        prompts = self.config.models[wildcards.model].prompts
        return Param(json.dumps([each.model_dump() for each in prompts]), list(map(_with_media_by_content, prompts)))

    @ending_the_run()
    def _adapter(self, model: str) -> Adapter:
        if adapter := self.config.models[model].adapter:
            return adapter
        raise UserError(f"{model} has no adapter.", "Name one as `adapter` in its entry.")

    def merged_adapter(self, wildcards: Wildcards) -> list[str]:
        adapter = self.config.models[wildcards.model].adapter
        return [paths.ADAPTER_SNAPSHOT.format(model=wildcards.model)] if adapter and adapter.merge else []

    @ending_the_run()
    def separate_adapter(self, wildcards: Wildcards) -> str:
        if self._adapter(wildcards.model).merge:
            raise UserError(f"{wildcards.model} has its adapter merged in.", "Set `merge: false` on the adapter.")
        return paths.ADAPTER_SNAPSHOT.format(model=wildcards.model)

    @property
    def model_source(self) -> SourcePlan:
        return SourcePlan(self.config.models.__getitem__, paths.REVISION, self._forces_targets)

    @property
    def adapter_source(self) -> SourcePlan:
        return SourcePlan(self._adapter, paths.ADAPTER_REVISION, self._forces_targets)

    def lora(self, wildcards: Wildcards) -> list[str]:
        adapter = self.config.models[wildcards.model].adapter
        patterns = (paths.LORA, paths.LORA_MANIFEST) if adapter and not adapter.merge else ()
        return [pattern.format(model=wildcards.model) for pattern in patterns]

    def our_imatrix(self, wildcards: Wildcards) -> list[str]:
        is_made = self.config.makes_imatrix(wildcards.model, wildcards.quant)
        return [paths.IMATRIX.format(model=wildcards.model)] if is_made else []

    def supplied_imatrix(self, wildcards: Wildcards) -> Param:
        """It is no input, because Snakemake would read braces in its path. Its name enters the quantized file."""
        path = self.config.models[wildcards.model].imatrix
        return Param(path, Path(path).name, watches=path) if isinstance(path, str) else Param("")

    @ending_the_run()
    def recipe(self, wildcards: Wildcards) -> Param:
        recipes = self.config.models[wildcards.model].recipes
        if wildcards.quant.lower() not in recipes:
            raise UserError(f"{wildcards.model} has no recipe {wildcards.quant}.", "Add it under its `recipes`.")
        return _with_ordered_pins(recipes[wildcards.quant.lower()])

    def variant(self, wildcards: Wildcards) -> Param:
        variant = self.config.variant(wildcards.quant)
        return _with_ordered_pins(variant) if variant else Param("null")

    def quantizer_parts(self) -> list[str]:
        parts = ["library"] if self.config.llama_cpp.path else ["library", "quantize"]
        return [paths.LLAMA_CPP.format(part=part) for part in parts]

    def each_quant(self, pattern: str) -> Callable[[Wildcards], list[str]]:
        """The path for the type that a target names, or else for every configured type."""
        return lambda wildcards: [
            pattern.format(model=wildcards.model, quant=quant)
            for quant in ([wildcards.quant] if "quant" in dict(wildcards.items()) else self._quants(wildcards.model))
        ]

    @ending_the_run()
    def _quants(self, model: str) -> list[str]:
        if quants := self.config.quants_of(model):
            return quants
        remedy = "Add a stock type to `quants`, or one of those recipes to the model."
        raise UserError(f"`quants` lists no type that {model} has.", remedy)

    def unknown_gguf_pattern(self) -> str:
        models, projected = f"(?:{self.model_pattern})", f"(?:{self.pattern_of_models(from_gguf=False)})"
        return rf"(?!(?:{models}(?:-{self.quant_pattern}|-lora)?|mmproj-{projected}(?:-q8_0)?)\.(?:gguf|json)$)[^/]+"

    def unknown_report_pattern(self) -> str:
        reports = rf"summary\.txt$|index\.(?:html|json|txt)$|{self.quant_pattern}\."
        return rf"(?!(?:{self.model_pattern})/(?:{reports}))[^/]+/[^/]+"

    @ending_the_run()
    def explain_unknown(self, wildcards: Wildcards) -> NoReturn:
        """Names the nearest model or type for a target that no real rule makes."""
        models = self.config.models
        model, slash, report = wildcards.name.partition("/")
        quant = report.partition(".")[0] if report.count(".") > 1 else ""
        if not slash:
            stem = re.sub(r"^mmproj-|\.(gguf|json)$", "", model)
            prefixes = [name for name in models if stem.startswith(f"{name}-")]
            model = max(prefixes, key=len) if prefixes else re.sub(f"-{self.quant_pattern}$", "", stem)
            quant = stem[len(model) + 1 :]
        self.config.entry(model)
        if quant:
            self.config.types.file_type(quant, self.config.models[model].recipes)
        examples = (pattern.format(model=model, quant="q4_k_m") for pattern in (paths.QUANT, paths.SUMMARY))
        raise UserError(f"No rule makes {wildcards.name}.", f"Targets look like {' or '.join(examples)}.")


class SourcePlan:
    """The same for the source of each model, or of each model's adapter."""

    def __init__(self, source_of: Callable[[str], Source], commit_pattern: str, is_forced: bool) -> None:
        self._source_of, self._commit_pattern, self._is_forced = source_of, commit_pattern, is_forced

    def location(self, wildcards: Wildcards) -> Param:
        source = self._source_of(wildcards.model)
        return Param(source.source, source.source, watches=source.source if source.is_folder else None)

    def revision(self, wildcards: Wildcards) -> str:
        return self._source_of(wildcards.model).revision

    def commit_file(self, wildcards: Wildcards) -> list[str]:
        is_folder = self._source_of(wildcards.model).is_folder
        return [] if is_folder else [self._commit_pattern.format(model=wildcards.model)]

    def lost_commit(self, wildcards: Wildcards) -> Param:
        """The commit in a file that has been deleted. To free the downloads must not move a model along its branch."""
        path, source = self._commit_pattern.format(model=wildcards.model), self._source_of(wildcards.model)
        record, settings = records.load(path), {"source": source.source, "revision": source.revision}
        is_lost = record and record.basis and record.basis.settings == settings and record.state(path) != State.WHOLE
        return Param(record.outputs[path].content if record and is_lost and not self._is_forced else "")
