"""What the rules ask of the config: each job's inputs, settings and fingerprint."""

import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from ggufmake import files, paths
from ggufmake.config import Adapter, Config, Source, known_type
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.run import staleness
from ggufmake.source import selection

Wildcards = Any


def fail(error: UserError) -> NoReturn:
    """Ends the run with just the message. Snakemake would wrap an ordinary exception in a traceback."""
    sys.exit(f"\nggufmake error: {error}\n")


class Plan:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.model_pattern = "|".join(map(re.escape, config.models))
        recipes = sorted({re.escape(name) for entry in config.models.values() for name in entry.recipes})
        self.type_pattern = f"(?i:{'|'.join(pin.TYPES)})"
        self.recipe_pattern = f"(?i:{'|'.join(recipes or ['(?!)'])})"
        self.quant_pattern = f"(?:{self.type_pattern}|{self.recipe_pattern})"
        self.default_models = [
            name for name, entry in config.models.items() if entry.by_default and config.quants_of(name)
        ]
        self.llama_cpp = json.dumps(config.llama_cpp.model_dump(exclude={"path"}))
        self.quantizing_llama_cpp = json.dumps(config.llama_cpp.model_dump())
        self._influences = cache(self._find_influences)

    def setting(self, key: str) -> Callable[[Wildcards], str]:
        return lambda wildcards: str(getattr(self.config.models[wildcards.model], key))

    def conversion_settings(self, wildcards: Wildcards) -> str:
        return json.dumps(self._conversion_settings(wildcards.model))

    def _conversion_settings(self, model: str) -> dict[str, Any]:
        return self.config.models[model].model_dump(include={"chat_template", "stop_tokens", "accept"})

    def prompts(self, wildcards: Wildcards) -> str:
        return json.dumps([prompt.model_dump() for prompt in self.config.models[wildcards.model].prompts])

    def revision(self, wildcards: Wildcards) -> list[str]:
        return [] if self.config.models[wildcards.model].is_folder else [paths.REVISION.format(model=wildcards.model)]

    def _adapter(self, model: str) -> Adapter:
        return self.config.models[model].adapter or fail(
            UserError(f"{model} has no adapter.", "Name one as `adapter` in its entry.")
        )

    def adapter_setting(self, key: str) -> Callable[[Wildcards], str]:
        return lambda wildcards: getattr(self._adapter(wildcards.model), key)

    def adapter_state(self, wildcards: Wildcards) -> str:
        return files.digest(source_state(self._adapter(wildcards.model)), staleness.code("download"))

    def adapter_revision(self, wildcards: Wildcards) -> list[str]:
        is_folder = self._adapter(wildcards.model).is_folder
        return [] if is_folder else [paths.ADAPTER_REVISION.format(model=wildcards.model)]

    def merged_adapter(self, wildcards: Wildcards) -> list[str]:
        adapter = self.config.models[wildcards.model].adapter
        return [paths.ADAPTER_SNAPSHOT.format(model=wildcards.model)] if adapter and adapter.merge else []

    def separate_adapter(self, wildcards: Wildcards) -> str:
        if self._adapter(wildcards.model).merge:
            fail(UserError(f"{wildcards.model} has its adapter merged in.", "Set `merge: false` on the adapter."))
        return paths.ADAPTER_SNAPSHOT.format(model=wildcards.model)

    def lora(self, wildcards: Wildcards) -> list[str]:
        adapter = self.config.models[wildcards.model].adapter
        patterns = (paths.LORA, paths.LORA_MANIFEST) if adapter and not adapter.merge else ()
        return [pattern.format(model=wildcards.model) for pattern in patterns]

    def imatrix(self, wildcards: Wildcards) -> list[str]:
        """The user's own file, or ours where the config asks for it or the type needs one."""
        setting = self.config.models[wildcards.model].imatrix
        if isinstance(setting, str):
            if not Path(setting).is_file():
                fail(UserError(f"The imatrix {setting} of {wildcards.model} does not exist.", "Check its path."))
            return [setting]
        return self.our_imatrix(wildcards)

    def our_imatrix(self, wildcards: Wildcards) -> list[str]:
        """A user's file is no input, because Snakemake would read braces in its name. The fingerprint covers it."""
        setting = self.config.models[wildcards.model].imatrix
        needed = not isinstance(setting, str) and (setting or wildcards.quant.lower() in pin.NEED_IMATRIX)
        return [paths.IMATRIX.format(model=wildcards.model)] if needed else []

    def recipe(self, wildcards: Wildcards) -> str:
        recipes = self.config.models[wildcards.model].recipes
        if wildcards.quant.lower() not in recipes:
            fail(
                UserError(f"{wildcards.model} has no recipe {wildcards.quant}.", "Add it under the model's `recipes`.")
            )
        return recipes[wildcards.quant.lower()].model_dump_json()

    def quantizer_parts(self) -> list[str]:
        parts = ["library"] if self.config.llama_cpp.path else ["library", "quantize"]
        return [paths.LLAMA_CPP.format(part=part) for part in parts]

    def each_quant(self, pattern: str) -> Callable[[Wildcards], list[str]]:
        """The path for the type that a target names, or else for every configured type."""
        return lambda wildcards: [
            pattern.format(model=wildcards.model, quant=quant)
            for quant in ([wildcards.quant] if "quant" in dict(wildcards.items()) else self._quants(wildcards.model))
        ]

    def _quants(self, model: str) -> list[str]:
        remedy = "Add a stock type to `quants`, or one of those recipes to the model."
        return self.config.quants_of(model) or fail(UserError(f"`quants` lists no type that {model} has.", remedy))

    def fingerprint(self, stage: str, after: str | None = None) -> Callable[[Wildcards], str]:
        """Covers the stage's code and settings, and those of each stage before it.

        Snakemake forgets a failed job's params. Without the chain it would then take the old final file for fresh.
        """

        def compute(wildcards: Wildcards) -> str:
            quant = wildcards.get("quant", "").lower()
            return staleness.fingerprint(self._influences(stage, wildcards.get("model"), quant, after))

        return compute

    def _find_influences(self, stage: str, model: str, quant: str, after: str | None = None) -> dict[str, str]:
        """A digest of each thing that decides the stage's result, under the name that `ggufmake status` gives it."""
        influences = {f"the {stage} code": staleness.code(stage)}
        if stage.startswith("llama."):
            return influences
        entry = self.config.models[model]
        if stage == "quantize" and quant in entry.recipes:
            recipe = {"the recipe": files.digest(entry.recipes[quant].model_dump_json())}
            return self._influences("recipe.tune", model, "", "recipe.sensitivity") | recipe
        own: dict[str, Any] = {}
        match stage:
            case "download":
                before, own = None, {"the source": source_state(entry)}
            case "pad_vocab":
                merged = entry.adapter and entry.adapter.merge
                before, own = "download", {"the adapter": source_state(self._adapter(model)) if merged else None}
            case "convert":
                before = "pad_vocab"
                own = {
                    "the model's settings": self._conversion_settings(model),
                    "the llama.cpp options": self.llama_cpp,
                }
            case "adapter":
                before, own = "convert", {"the adapter": source_state(self._adapter(model))}
            case "corpus":
                before = "convert"
                own = {"the calibration text": [file_state(entry.calibration_text), entry.calibration_tokens]}
            case "imatrix" | "recipe.sensitivity":
                before = "corpus"
            case "quantize":
                is_ours = (entry.imatrix or quant in pin.NEED_IMATRIX) and not isinstance(entry.imatrix, str)
                before = "imatrix" if is_ours else "convert"
                imatrix = file_state(entry.imatrix) if isinstance(entry.imatrix, str) else bool(is_ours)
                own = {"your llama.cpp": self._own_quantizer_state(), "the imatrix": imatrix}
            case _:
                before = after or "quantize"
        influences |= {name: files.digest(value) for name, value in own.items()}
        # Only the steps from quantizing on depend on the type, so the others are worked out once for each model.
        return (self._influences(before, model, quant if before == "quantize" else "") if before else {}) | influences

    def _own_quantizer_state(self) -> Any:
        if not self.config.llama_cpp.path:
            return None
        from ggufmake.llama.build import own_quantizer

        try:
            program = own_quantizer(self.config.llama_cpp.path)
        except UserError as error:
            fail(error)
        return [file_state(str(path)) for path in (program, *sorted(program.parent.glob("lib*")))]

    def unknown_gguf_pattern(self) -> str:
        return rf"(?!(?:{self.model_pattern})(?:-{self.quant_pattern}|-lora)?\.(?:gguf|json)$)[^/]+"

    def unknown_report_pattern(self) -> str:
        reports = rf"summary\.txt$|index\.(?:html|json|txt)$|{self.quant_pattern}\."
        return rf"(?!(?:{self.model_pattern})/(?:{reports}))[^/]+/[^/]+"

    def explain_unknown(self, wildcards: Wildcards) -> NoReturn:
        """Names the nearest model or type for a target that no real rule makes."""
        models = self.config.models
        model, slash, report = wildcards.name.partition("/")
        quant = report.partition(".")[0] if report.count(".") > 1 else ""
        if not slash:
            stem = re.sub(r"\.(gguf|json)$", "", model)
            prefixes = [name for name in models if stem.startswith(f"{name}-")]
            model = max(prefixes, key=len) if prefixes else re.sub(f"-{self.quant_pattern}$", "", stem)
            quant = stem[len(model) + 1 :]
        try:
            self.config.entry(model)
            if quant:
                known_type(quant, self.config.models[model].recipes)
            examples = (pattern.format(model=model, quant="q4_k_m") for pattern in (paths.QUANT, paths.SUMMARY))
            raise UserError(f"No rule makes {wildcards.name}.", f"Targets look like {' or '.join(examples)}.")
        except UserError as error:
            fail(error)


def source_state(source: Source) -> Any:
    folder = Path(source.source)
    return [source.source, selection.folder_state(folder) if folder.is_dir() else source.revision]


def file_state(path: str | None) -> Any:
    with suppress(OSError, TypeError):
        stat = Path(path).stat()  # type: ignore[arg-type]
        return [path, stat.st_size, stat.st_mtime_ns]
    return path
