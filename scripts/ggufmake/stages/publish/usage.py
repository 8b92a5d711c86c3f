"""The commands that a model card gives for running its leading file."""

import re
import shlex

from ggufmake.hub import checksums
from ggufmake.llama import hub_choice
from ggufmake.stages.publish import modelfile
from ggufmake.stages.publish.release import Release

PROGRAMS = {"text": ["llama-cli", "llama-server"], "encoder-decoder": ["llama-completion"]}
OPTIONS = {"text": [], "embedding": ["--embeddings"], "reranker": ["--reranking"], "encoder-decoder": ["-p", "PROMPT"]}
STOCK_TYPE = re.compile(r"[it]?q\d_\w+|b?f\d+")
OLLAMA_TAG = re.compile(r"\w[\w.-]{0,79}", re.ASCII)


def _tag(release: Release) -> str | None:
    """The leading file's type, unless that would find another file too, or none."""
    names, lead = [file.pieces[0] for file in release.models], release.lead
    return lead.type.upper() if hub_choice.answering_to(lead.type, names) == lead.pieces[:1] else None


def _llama_cpp(release: Release, model: list[str]) -> list[str]:
    options = [*model, *(["--lora", release.lora.name] if release.lora else []), *OPTIONS[release.kind]]
    return [shlex.join([program, *options]) for program in PROGRAMS.get(release.kind, ["llama-server"])]


def _ollama(release: Release) -> list[str]:
    """The Hub does not serve Ollama a split file, and knows only stock types by name."""
    lead = release.lead
    is_stock = STOCK_TYPE.fullmatch(lead.type) and not {"recipe", "variant"} & lead.record.keys()
    tag = (_tag(release) if is_stock else None) or lead.name
    if not release.runs_in_ollama or "parts" in lead.record or not OLLAMA_TAG.fullmatch(tag):
        return []
    command = f"ollama {'run' if release.kind == 'text' else 'pull'} hf.co/{release.repository}:{tag}"
    return [f"{command}  # without the adapter" if release.lora else command]


def from_the_hub(release: Release) -> list[str]:
    repository, tag = release.repository, _tag(release)
    model = ["-hf", f"{repository}:{tag}"] if tag else ["-hf", repository, "--hf-file", release.lead.pieces[0]]
    fetch = [shlex.join(["hf", "download", repository, release.lora.name, "--local-dir", "."])] if release.lora else []
    return [*fetch, *_llama_cpp(release, model), *_ollama(release)]


def from_a_copy(release: Release) -> list[str]:
    model = ["-m", release.lead.pieces[0], *(["--mmproj", release.projector.name] if release.projector else [])]
    commands = [f"sha256sum -c --ignore-missing {checksums.NAME}", *_llama_cpp(release, model)]
    if release.runs_in_ollama:
        name = re.sub(r"[^a-z0-9.]+", "-", release.name.lower()).strip("-.")[:80] or "model"
        commands.append(f"ollama create {name} -f {modelfile.NAME}")
    return commands
