"""Where everything lives. Work paths are relative to the work folder, and those with braces are rule patterns."""

import os
import re
from pathlib import Path

lazy import platformdirs

PACKAGE = Path(__file__).parent
# A wheel carries the workflow inside the package; a checkout has it at the top.
WORKFLOW = PACKAGE / "workflow" if (PACKAGE / "workflow").is_dir() else PACKAGE.parent.parent
SNAKEFILE = WORKFLOW / "Snakefile"

ROOT = Path("models")
HUB = ROOT / "hf"
GGUF = ROOT / "gguf"
RECORDS = ROOT / "records"
WORK = ROOT / ".work"
SCRATCH = WORK / "scratch"
STAGED = "outputs"  # in a job's own scratch folder
# Where a job's outputs wait between passing their checks and taking their final names.
CHECKED = WORK / "checked"
DRAFTS = WORK / "drafts"
DIGESTS = WORK / "digests"
TICKETS = WORK / "tickets"
CONFIGS = WORK / "configs"
# The entry with which `ggufmake quantize` last built each model that has no config.
LAST_ENTRIES = WORK / "entries"
# Each source's README and licence files by their digests, which a publish folder needs even once the source has gone.
NOTICES = HUB / "notices"
RUN_LOCK = WORK / "run.lock"
JOBS_LOCK = WORK / "jobs.lock"

# Which tree each `llama_cpp.source` has led to.
TREES = ROOT / "llama.cpp" / "trees"
LLAMA_CPP = "models/llama.cpp/{part}.json"
LLAMA_CPP_TESTS = "models/reports/llama.cpp-tests.txt"
REVISION = "models/hf/{model}.revision.json"
SNAPSHOT = "models/hf/{model}.snapshot.json"
ADAPTER_REVISION = "models/hf/{model}.adapter-revision.json"
ADAPTER_SNAPSHOT = "models/hf/{model}.adapter-snapshot.json"
TEXT = "models/hf/texts/{digest}"
VOCAB = "models/vocab/{model}/vocab.json"
TOKENIZER = "models/vocab/{model}/tokenizer.json"
BASE = "models/gguf/{model}.gguf"
BASE_MANIFEST = "models/gguf/{model}.json"
LORA = "models/gguf/{model}-lora.gguf"
LORA_MANIFEST = "models/gguf/{model}-lora.json"
PROJECTOR = "models/gguf/mmproj-{model}.gguf"
PROJECTOR_MANIFEST = "models/gguf/mmproj-{model}.json"
SMALL_PROJECTOR = "models/gguf/mmproj-{model}-q8_0.gguf"
SMALL_PROJECTOR_MANIFEST = "models/gguf/mmproj-{model}-q8_0.json"
CORPUS = "models/imatrix/{model}.corpus.txt"
IMATRIX = "models/imatrix/{model}.imatrix.gguf"
IMATRIX_RECORD = "models/imatrix/{model}.imatrix.json"
SUPPLIED_IMATRIX_RECORD = "models/imatrix/{model}.supplied.json"
SENSITIVITY = "models/recipes/{model}.sensitivity.safetensors"
RECIPE_OPTIONS = "models/recipes/{model}-{quant}.options.json"
QUANT = "models/gguf/{model}-{quant}.gguf"
QUANT_MANIFEST = "models/gguf/{model}-{quant}.json"
STATS = "models/reports/{model}/{quant}.stats.json"
STATS_TABLE = "models/reports/{model}/{quant}.stats.txt"
SMOKE = "models/reports/{model}/{quant}.smoke.json"
QUANT_SUMMARY = "models/reports/{model}/{quant}.summary.txt"
SUMMARY = "models/reports/{model}/summary.txt"
PASSAGES = "models/evaluation/{model}/{text}/passages.json"
REFERENCE = "models/evaluation/{model}/{text}/reference.bin"
SCORE = "models/evaluation/{model}/{text}/{quant}.score.json"
MEMORY = "models/evaluation/{model}/memory.json"
EVALUATION = "models/reports/{model}/{quant}.evaluation.json"
SPEED = "models/reports/{model}/{quant}.speed.json"
REPORT = "models/reports/{model}/index.html"
REPORT_DATA = "models/reports/{model}/index.json"
REPORT_TEXT = "models/reports/{model}/index.txt"
PUBLISH = "models/publish/{model}"
PUBLISH_CHECKSUMS = "models/publish/{model}/SHA256SUMS"

ROOT_VARIABLE = "GGUFMAKE_MODELS"


def move_root(root: Path) -> None:
    """Puts every work path under another folder than models, as the prefix of a Snakemake module asks."""
    old = ROOT
    for name, value in list(globals().items()):
        if name.isupper() and isinstance(value, str | Path) and Path(value).is_relative_to(old):
            globals()[name] = type(value)(root / Path(value).relative_to(old))


if ROOT_VARIABLE in os.environ:  # in the job of such a module
    move_root(Path(os.environ[ROOT_VARIABLE]))

SPLIT_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.(?i:gguf)$)")


def parts_of(gguf: Path) -> list[Path]:
    """All the files of a split GGUF, given any one of them."""
    if not (found := SPLIT_PART.search(gguf.name)) or not int(found[1]):
        return [gguf]
    return [gguf.with_name(SPLIT_PART.sub(f"-{n + 1:05}-of-{found[1]}", gguf.name)) for n in range(int(found[1]))]


def manifest_of(gguf: Path) -> Path:
    return gguf.with_suffix(".json")


def cache() -> Path:
    """The per-user cache, which all work folders share."""
    return Path(os.environ.get("GGUFMAKE_CACHE") or platformdirs.user_cache_path("ggufmake")).expanduser().absolute()


def snapshot_folder(source: str, commit: str) -> Path:
    return HUB / source.replace("/", "--") / commit
