"""The config's schema, and the one place that reads it."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import unquote

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ggufmake import bounded_yaml, files, named_types, paths
from ggufmake.errors import UserError, nearest
from ggufmake.named_types import KnownTypes

SHIPPED = paths.WORKFLOW / "config.yaml"
OF_FOLDER = Path("config.yaml")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
HUB_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<id>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:/(?P<page>tree|commit|blob|resolve)/(?P<revision>refs/\w+/\w+|[^/?#]+)(?:/(?P<inner>[^?#]+?))?)?/?(?:[?#].*)?",
    re.IGNORECASE,
)
HUB_GGUF = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)/(?P<file>.+\.(?i:gguf))")
SWITCH = re.compile(r"-DGGML_\w+=\w+")
# Snakemake reads {word} and <word> in a path as placeholders.
MODEL_NAME = re.compile(r"(?![-. ]|.*<[a-z][a-z0-9_]*>)[^/\\{}\x00-\x1f]{1,100}(?<! )")
NAME_RULE = "a name has at most 100 characters, none of / \\ { }, no <word>, and no -, . or space at its start"
MOST_CALIBRATION_TOKENS = 10**7

OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Words = Annotated[list[str], OneOrMany]
Location = Annotated[str, AfterValidator(lambda value: expanduser(value.strip())), Field(min_length=1)]


def _known_types(validation: ValidationInfo) -> KnownTypes:
    assert isinstance(validation.context, KnownTypes)
    return validation.context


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
    image: Location | None = None
    audio: Location | None = None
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


def _repository(value: str) -> str:
    return address["id"] if (address := HUB_ADDRESS.fullmatch(value)) else value


class Origin(NamedTuple):
    source: str
    commit: str | None


def built_from(model: str, role: Literal["source", "adapter"]) -> Origin | None:
    """That from which this folder's files of a model came, if it has any."""
    snapshot = paths.SNAPSHOT if role == "source" else paths.ADAPTER_SNAPSHOT
    for pattern in (snapshot, paths.BASE_MANIFEST, paths.LORA_MANIFEST):
        with suppress(OSError, UserError, KeyError, TypeError):
            content = files.read_json(Path(pattern.format(model=model)))
            found = content if pattern == snapshot else content[role]
            return Origin(str(Path(found["source"])), found["commit"])
    return None


class Source(Section):
    source: Location
    revision: str = "main"
    _is_folder: bool = False
    _could_be_either: bool = False

    @property
    def is_folder(self) -> bool:
        """Whether it lies on this disk, as a folder or a GGUF file."""
        return self._is_folder

    @property
    def is_gguf(self) -> bool:
        is_file_name = self.source.lower().endswith(".gguf") and not Path(self.source).is_dir()
        return is_file_name and (self._is_folder or bool(HUB_GGUF.fullmatch(self.source)))

    def model_post_init(self, _: Any) -> None:
        if address := HUB_ADDRESS.fullmatch(self.source):
            if address["page"] == "tree" and address["inner"]:
                raise ValueError(f"{self.source} is a folder inside a repository. Download it, and name the copy.")
            revision = unquote(address["revision"] or self.revision)
            if self.revision not in ("main", revision) and revision != "main":
                raise ValueError(f"The address names the revision {revision}, and `revision` {self.revision}.")
            file = f"{address['id']}/{unquote(address['inner'] or '')}"
            self.source = file if HUB_GGUF.fullmatch(file) else address["id"]
            self.revision = self.revision if revision == "main" else revision
        elif re.match("https?://", self.source):
            raise ValueError(f"{self.source} is not the address of a model on the Hub. Give its id, as OWNER/NAME.")
        else:
            is_gguf = self.source.lower().endswith(".gguf")
            self._could_be_either = bool((HUB_GGUF if is_gguf else HUB_ID).fullmatch(self.source.rstrip("/")))
            # To resolve `..` by its spelling would lead elsewhere behind a symbolic link.
            self.source = str(Path(self.source))
            self._is_folder = not self._could_be_either or Path(self.source).exists()

    def keep_kind(self, earlier: Origin | None) -> None:
        """A folder such as Qwen/x that has gone is not the Hub's model of that name, nor the other way round."""
        if self._could_be_either and earlier and earlier.source == self.source:
            self._is_folder = not earlier.commit


class Adapter(Source):
    merge: bool = True


def _checked_by(check: Callable[[KnownTypes, str], str]) -> AfterValidator:
    def validate(value: str, validation: ValidationInfo) -> str:
        try:
            return check(_known_types(validation), value)
        except UserError as error:
            raise ValueError(str(error).replace("\n", " ")) from None

    return AfterValidator(validate)


def _no_comma(size: Any) -> Any:
    if "," in str(size):
        raise ValueError("Write a size without a comma, such as 4.5GB or 4500MB.")
    return size


Size = Annotated[ByteSize, BeforeValidator(_no_comma)]


FileType = Annotated[str, _checked_by(KnownTypes.file_type)]
TensorType = Annotated[str, _checked_by(KnownTypes.tensor_type)]
RecipeName = Annotated[str, _checked_by(KnownTypes.own_name)]
VariantName = Annotated[str, _checked_by(partial(KnownTypes.own_name, kind="variant"))]
SetName = Annotated[str, _checked_by(partial(KnownTypes.own_name, kind="set"))]


class Variant(Section):
    """A stock type with some of its tensors at other types. Nothing is measured."""

    start: FileType
    embeddings: TensorType | None = None
    output: TensorType | None = None
    pin: dict[str, TensorType] = {}

    @property
    def types(self) -> set[str]:
        return {kind.lower() for kind in (self.start, self.embeddings, self.output, *self.pin.values()) if kind}


class Recipe(Section):
    size: Size | None = Field(None, gt=0)
    start: FileType | None = None
    pin: dict[str, TensorType] = {}
    compensate: bool = True

    @model_validator(mode="after")
    def _has_a_goal(self) -> Self:
        if not self.size and not self.start:
            raise ValueError("A recipe needs a `size`, such as 4.5GB, or a stock type to `start` from.")
        return self


AcceptableCheck = Literal["token_ids", "chat_template", "logits", "positions", "decoding", "vision", "audio"]


class ModelEntry(Source):
    recipes: dict[RecipeName, Annotated[Recipe, _shorthand("size")]] = {}
    by_default: bool = True
    chat_template: str | None = None
    stop_tokens: Words | None = None
    adapter: Annotated[Adapter, _shorthand("source")] | None = None
    imatrix: bool | Location = Field(False, union_mode="left_to_right")
    calibration_text: Location | None = None
    calibration_tokens: int = Field(16384, ge=512, le=MOST_CALIBRATION_TOKENS)
    publish_to: Annotated[Location, AfterValidator(_repository)] | None = None
    card_text: Location | None = None
    publish_unquantized: bool = False
    accept: Annotated[list[AcceptableCheck], OneOrMany] = []
    trust_remote_code: bool = False
    anonymous: bool = False
    text_only: bool = False
    prompts: list[Annotated[Prompt, _shorthand("text")]] = []

    @model_validator(mode="after")
    def _fits_its_source(self) -> Self:
        if self.trust_remote_code and not self.is_folder and not re.fullmatch("[0-9a-fA-F]{40,64}", self.revision):
            raise ValueError("trust_remote_code needs `revision` to be a whole commit, so that the code cannot change.")
        for key in ("adapter", "recipes", "chat_template", "stop_tokens") if self.is_gguf else ():
            if getattr(self, key):
                raise ValueError(f"`{key}` needs the original model as the source, and {self.source} is a GGUF.")
        return self


class Evaluation(Section):
    effort: float = Field(1.0, ge=0.05, le=100)
    context: int = Field(4096, ge=64)
    texts: dict[str, Location] = {}


class GitSource(Section):
    git: Location
    revision: str = "HEAD"

    @field_validator("git")
    @classmethod
    def _no_secret(cls, url: str) -> str:
        if re.match(r"(?i:https?)://[^/]*@|\w+://[^/]*:[^/]*@", url):
            raise ValueError("The address holds a login, which would reach logs and manifests. Use a git credential.")
        return url

    @field_validator("revision")
    @classmethod
    def _one_name(cls, revision: str) -> str:
        if not re.fullmatch(r"\w[^\s:*^~]*", revision := revision.strip()):
            raise ValueError(f"{revision!r} is not the name of a branch, a tag or a commit.")
        return revision


def _folder_or_git(value: Any) -> Any:
    """An address alone stands for its default branch."""
    is_address = isinstance(value, str) and re.match(r"\s*(\w+://|[\w.-]+@[\w.-]+:)", value)
    return {"git": value} if is_address else value


TreeSource = Annotated[
    Annotated[Location, Tag("folder")] | Annotated[GitSource, Tag("repository")],
    Discriminator(lambda value: "folder" if isinstance(value, str) else "repository"),
    BeforeValidator(_folder_or_git),
]


class LlamaCpp(Section):
    source: TreeSource | None = None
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


def _without_sets(words: Iterable[str], sets: Mapping[str, list[str]]) -> list[str]:
    names = (name for word in words for name in word.replace(",", " ").split())
    return [member for name in names for member in sets.get(name.lower(), [name])]


class Config(Section):
    models: dict[str, Annotated[ModelEntry, _shorthand("source")]] = Field(min_length=1)
    variants: dict[VariantName, Variant] = {}
    sets: dict[SetName, Words] = {}
    quants: Words = Field(["q5_k_m"], min_length=1)
    fast_encoders: bool = True
    small_disk: bool = False
    llama_cpp: LlamaCpp = LlamaCpp()
    evaluation: Evaluation = Evaluation()
    split_size: Size = Field(ByteSize(48 * 10**9), ge=10**6)
    _types: KnownTypes
    _variants: dict[str, Variant]

    def model_post_init(self, types: KnownTypes) -> None:
        """A built-in name gives way to a type of the tree's, and to a name that the config defines."""
        taken = {*types.files, *self.recipe_names, *self.sets}
        built_in = {
            name: Variant.model_construct(start=start, embeddings="q8_0", output="q8_0")
            for name, start in named_types.LARGE_HEADS.items()
            if name not in taken and start in types.files
        }
        self._variants = built_in | self.variants
        self._types = types.with_variants({name: variant.types for name, variant in self._variants.items()})

    @property
    def types(self) -> KnownTypes:
        """Those of the llama.cpp, and the variants."""
        return self._types

    def variant(self, quant: str) -> Variant | None:
        return self._variants.get(quant.lower())

    def spelt_out(self, words: Iterable[str], recipes: Collection[str] = ()) -> list[str]:
        """The types that some words name, with each set replaced by its members."""
        known = (*self.types.files, *recipes)
        sets = {name: members for name, members in named_types.SETS.items() if name not in known}
        for name, members in self.sets.items():
            sets[name] = _without_sets(members, sets)
        names = _without_sets(words, sets)
        # The sets are offered again only so that a misspelt one gets the nearest.
        return list(dict.fromkeys(self.types.file_type(name, (*recipes, *sets)) for name in names))

    def entry(self, model: str) -> ModelEntry:
        if model not in self.models:
            raise UserError(f"The config has no model {model}.", nearest(model, self.models))
        return self.models[model]

    @property
    def recipe_names(self) -> set[str]:
        return {name for entry in self.models.values() for name in entry.recipes}

    def quants_of(self, model: str) -> list[str]:
        """Without the recipes that only other models have."""
        return [quant for quant in self.quants if quant in self.types.files or quant in self.models[model].recipes]

    def uses_imatrix(self, model: str, quant: str) -> bool:
        """The one place that decides it. A recipe takes its own measurements."""
        entry = self.models[model]
        return quant.lower() not in entry.recipes and (bool(entry.imatrix) or quant.lower() in self.types.need_imatrix)

    def makes_imatrix(self, model: str, quant: str) -> bool:
        """Whether that imatrix is one of ours, rather than a file of the user's."""
        return self.uses_imatrix(model, quant) and not isinstance(self.models[model].imatrix, str)

    @model_validator(mode="after")
    def _known_quants(self) -> Self:
        names = [*self.recipe_names, *self.variants, *self.sets]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} names more than one of a recipe, a variant and a set. Rename one.")
        for key, words in [*((f"sets.{name}", [name]) for name in self.sets), ("quants", self.quants)]:
            try:
                quants = self.spelt_out(words, self.recipe_names)
            except UserError as error:
                raise ValueError(f"{key}: {error}".replace("\n", " ")) from None
            if not quants or self.sets.keys() & quants:
                raise ValueError(f"{key}: List some types, or sets that are defined before it.")
        self.quants = quants
        return self

    @model_validator(mode="after")
    def _usable_names(self) -> Self:
        for name in self.models:
            if not MODEL_NAME.fullmatch(name):
                raise ValueError(f"models: {name!r} cannot name a file: {NAME_RULE}. The Hub id goes in `source`.")
        for one, other in itertools.combinations(self.models, 2):
            if self.types.collide(one, other, self.recipe_names):
                raise ValueError(f"models: The files of {other} would collide with those of {one}. Rename it.")
        return self

    @model_validator(mode="after")
    def _sources_keep_their_kinds(self) -> Self:
        for name, entry in self.models.items():
            entry.keep_kind(built_from(name, "source"))
            if entry.adapter:
                entry.adapter.keep_kind(built_from(name, "adapter"))
        return self


class _LiteralLoader(bounded_yaml.Loader):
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
        content = yaml.load(files.read_text(path), _LiteralLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UserError(
            f"{path}{f', line {mark.line + 1}' if mark else ''}: {getattr(error, 'problem', error)}.",
            "Indent with spaces, set each key once, and put quotes around text that has a colon or a brace.",
        ) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings.", "`ggufmake init` writes a config to start from.")
    return {str(key).lower(): value for key, value in content.items()}


def is_ours(path: Path) -> bool:
    """Many programs have a config.yaml."""
    with suppress(UserError):
        content = read(path)
        entries = content["models"].values() if isinstance(content.get("models"), dict) else ()
        has_source = any(isinstance(entry, dict) and "source" in entry for entry in entries)
        return has_source or content.keys() <= Config.model_fields.keys() or bool({"quants", "llama_cpp"} & {*content})
    return bool(re.search(rb"(?im)^(quants|llama_cpp):|^ +source:", path.read_bytes()))


def validated[Schema: Section](
    schema: type[Schema], settings: Mapping[str, Any], where: str, types: KnownTypes | None = None
) -> Schema:
    try:
        return schema.model_validate(settings, context=types)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ") for item in error.errors()]
        raise UserError(
            f"The config ({where}) has a mistake.", "\n".join(problems).replace("Value error, ", "")
        ) from None


def in_force(config_files: Iterable[Path]) -> list[Path]:
    return list(config_files) or [path for path in [OF_FOLDER] if path.exists()]


def merged(config_files: Iterable[Path]) -> dict[str, Any]:
    """Each top-level key replaces that of the file before."""
    return {key: value for path in config_files for key, value in read(path).items()}
