"""The config's schema, and the one place that reads it."""

import re
from collections.abc import Callable, Iterable, Mapping
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ggufmake import files, paths
from ggufmake.errors import UserError, nearest
from ggufmake.llama import pin

SHIPPED = paths.WORKFLOW / "config.yaml"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
HUB_ADDRESS = re.compile(r"(?:https?://)?(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)/?")
SWITCH = re.compile(r"-DGGML_\w+=\w+")
MODEL_NAME = re.compile(r"(?![-. ])[^/\\{}\x00-\x1f]{1,100}(?<! )")

OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Words = Annotated[list[str], OneOrMany]


def known_type(name: str, recipes: Iterable[str] = ()) -> str:
    if name.lower() not in (known := [*pin.TYPES, *recipes]):
        raise UserError(f"There is no type {name}.", nearest(name.replace("-", "_"), known))
    return name.lower()


class Section(BaseModel, coerce_numbers_to_str=True):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        settings = {str(key).lower().replace("-", "_"): item for key, item in value.items()}
        for key in settings.keys() - cls.model_fields.keys():
            raise ValueError(f"There is no setting {key}. {nearest(key, cls.model_fields)}")
        return {key: item for key, item in settings.items() if item is not None}


class Prompt(Section):
    text: str | None = None
    chat: str | None = None
    expect: str | None = None
    max_tokens: int = Field(64, ge=1)
    temperature: float = Field(0.0, ge=0, le=10)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.text) == bool(self.chat):
            raise ValueError("A prompt needs either `text`, which is used as it is, or `chat`, a user's message.")
        return self


def _shorthand(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value or {})


def _plain_location(value: str) -> str:
    address = HUB_ADDRESS.fullmatch(value.strip())
    return address[1] if address else expanduser(value.strip())


Location = Annotated[str, AfterValidator(_plain_location), Field(min_length=1)]


class Source(Section):
    source: Location
    revision: str = "main"

    @property
    def is_folder(self) -> bool:
        return Path(self.source).exists() or not HUB_ID.fullmatch(self.source)


class Adapter(Source):
    merge: bool = True


def _as_value_error(check: Callable[[str], str]) -> AfterValidator:
    def validate(value: str) -> str:
        try:
            return check(value)
        except UserError as error:
            raise ValueError(str(error).replace("\n", " ")) from None

    return AfterValidator(validate)


def _tensor_type(name: str) -> str:
    known = {kind.lower(): kind for kind in pin.TENSOR_TYPES}
    if name.lower() not in known:
        raise UserError(f"A tensor cannot have the type {name}.", nearest(name, pin.TENSOR_TYPES))
    return known[name.lower()]


def _recipe_name(name: str) -> str:
    if not re.fullmatch(r"\w+(\.\d\w*)?", name, re.ASCII) or name.lower() in (*pin.TYPES, "lora"):
        raise UserError(f"{name} cannot name a recipe.", "Use one word, such as best or 4.5gb, that is no stock type.")
    return name.lower()


def _no_comma(size: Any) -> Any:
    if "," in str(size):
        raise ValueError("Write a size without a comma, such as 4.5GB or 4500MB.")
    return size


Size = Annotated[ByteSize, BeforeValidator(_no_comma)]


class Recipe(Section):
    size: Size | None = Field(None, gt=0)
    start: Annotated[str, _as_value_error(known_type)] | None = None
    pin: dict[str, Annotated[str, _as_value_error(_tensor_type)]] = {}
    compensate: bool = True

    @model_validator(mode="after")
    def _has_a_goal(self) -> Self:
        if not self.size and not self.start:
            raise ValueError("A recipe needs a `size`, such as 4.5GB, or a stock type to `start` from.")
        return self


class ModelEntry(Source):
    recipes: dict[Annotated[str, _as_value_error(_recipe_name)], Annotated[Recipe, _shorthand("size")]] = {}
    by_default: bool = True
    chat_template: str | None = None
    stop_tokens: Words | None = None
    adapter: Annotated[Adapter, _shorthand("source")] | None = None
    imatrix: bool | Location = Field(False, union_mode="left_to_right")
    calibration_text: Location | None = None
    calibration_tokens: int = Field(16384, ge=512)
    publish_to: Location | None = None
    accept: Annotated[list[Literal["token_ids", "chat_template", "logits"]], OneOrMany] = []
    prompts: list[Annotated[Prompt, _shorthand("text")]] = []


class Evaluation(Section):
    effort: float = Field(1.0, ge=0.05, le=100)
    context: int = Field(4096, ge=64)
    texts: dict[str, Location] = {}


class LlamaCpp(Section):
    openblas: bool = False
    cmake_options: Words = []
    path: str | None = None

    @field_validator("cmake_options")
    @classmethod
    def _definitions(cls, options: list[str]) -> list[str]:
        for option in options:
            if not re.fullmatch(r"-D[\w.:]+=.*", option):
                raise ValueError(f"{option} is not a cmake definition such as -DGGML_CUDA=ON.")
        return options


class Config(Section):
    models: dict[str, Annotated[ModelEntry, _shorthand("source")]] = Field(min_length=1)
    quants: Words = Field(["q5_k_m"], min_length=1)
    fast_encoders: bool = True
    llama_cpp: LlamaCpp = LlamaCpp()
    evaluation: Evaluation = Evaluation()
    split_size: Size = Field(ByteSize(48 * 10**9), ge=10**6)

    def entry(self, model: str) -> ModelEntry:
        if model not in self.models:
            raise UserError(f"The config has no model {model}.", nearest(model, self.models))
        return self.models[model]

    def quants_of(self, model: str) -> list[str]:
        """Without the recipes that only other models have."""
        return [quant for quant in self.quants if quant in pin.TYPES or quant in self.models[model].recipes]

    @field_validator("quants")
    @classmethod
    def _types(cls, quants: list[str], others: ValidationInfo) -> list[str]:
        if "models" not in others.data:  # their own mistake is reported
            return quants
        recipes = [name for entry in others.data["models"].values() for name in entry.recipes]
        try:
            names = (name for entry in quants for name in entry.replace(",", " ").split())
            return list(dict.fromkeys(known_type(name, recipes) for name in names))
        except UserError as error:
            raise ValueError(str(error).replace("\n", " ")) from None

    @field_validator("models")
    @classmethod
    def _usable_names(cls, models: dict[str, ModelEntry]) -> dict[str, ModelEntry]:
        lower_case = [name.lower() for name in models]
        suffixes = [*pin.TYPES, "lora", *(recipe for entry in models.values() for recipe in entry.recipes)]
        for name in models:
            stem, _, suffix = name.lower().rpartition("-")
            if not MODEL_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot name a file. Use a short name, and put the Hub id in `source`.")
            if lower_case.count(name.lower()) > 1 or (stem in lower_case and suffix in suffixes):
                raise ValueError(f"The files of {name} would collide with another model's. Rename it.")
        return models


class _Loader(yaml.SafeLoader):
    """Leaves scalars as typed, for the schema to read: a commit such as 1e50123 is no number, and `no` is a word."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"The config {path} does not exist.", "Check the path, or write one with `ggufmake init`.")
    try:
        content = yaml.load(files.read_text(path), _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}.",
            "Indent with spaces, set each key once, and put quotes around text that has a colon or a brace.",
        ) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings.", "`ggufmake init` writes a config to start from.")
    return {str(key).lower(): value for key, value in content.items()}


def load(config_files: Iterable[Path] = (), overrides: Mapping[str, Any] | None = None) -> Config:
    """Each top-level key replaces that of the file before, so a user's models replace the shipped ones."""
    given = list(config_files) or [path for path in [Path("config.yaml")] if path.exists()]
    settings: dict[str, Any] = {}
    for path in [SHIPPED, *given]:
        settings |= read(path)
    try:
        return Config.model_validate(settings | dict(overrides or {}))
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, item['loc'])) or 'top level'}: {item['msg']}" for item in error.errors()]
        where = ", ".join(map(str, given)) or "the command line"
        raise UserError(
            f"The config ({where}) has a mistake.", "\n".join(problems).replace("Value error, ", "")
        ) from None
