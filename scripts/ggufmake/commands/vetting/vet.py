"""Compares a GGUF with its source, and with the file that we would make of that source."""

import random
from dataclasses import dataclass
from pathlib import Path

import torch

from ggufmake.commands.vetting import blame, settings
from ggufmake.commands.vetting.settings import Settings
from ggufmake.commands.vetting.sources import Original
from ggufmake.commands.vetting.trials import Results, Trials, failure
from ggufmake.commands.vetting.twin import Twin
from ggufmake.commands.vetting.verdict import FAILED, Difference, Verdict
from ggufmake.errors import UserError
from ggufmake.llama import gguf_metadata, isolation
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model, finite
from ggufmake.llama.tokens import PREFIX
from ggufmake.llama.whole_gguf import WholeGguf
from ggufmake.manifest import Check
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages import pad_vocab
from ggufmake.stages.convert import planning
from ggufmake.stages.convert.planning import PlannedFile

MOST_FURTHER_PROBES = 300


@dataclass(frozen=True)
class Finding:
    """`mended` is the file's own metadata, with the keys that fail a check put right."""

    verdict: Verdict
    mended: Settings


def _items(metadata: Settings, key: str) -> list[object]:
    value = metadata[PREFIX + key].value if PREFIX + key in metadata else []
    return [*value] if isinstance(value, list) else []


def _probe_changed_tokens(planned: PlannedFile, found: Settings, wanted: Settings, build: Build) -> None:
    """The usual probes would miss a single token or merge that differs, so its own text joins them."""
    vocabulary, comparison, numbers = planned.expected.vocabulary, planned.expected.comparison, set[int]()
    for key in ("tokens", "token_type", "scores"):
        pairs = zip(_items(found, key), _items(wanted, key), strict=False)
        numbers |= {number for number, (one, other) in enumerate(pairs) if one != other}
    merges = {*enumerate(_items(found, "merges"))} ^ {*enumerate(_items(wanted, "merges"))}
    numbers |= {vocabulary.ids.get(str(merge).replace(" ", ""), 0) for _, merge in merges}
    chosen = random.Random(0).sample(sorted(numbers), min(len(numbers), MOST_FURTHER_PROBES))
    texts = vocabulary.tokenizer.decode_batch([[number] for number in chosen], skip_special_tokens=False)
    with Model(build, planned.metadata, vocab_only=True) as right:
        comparison.probes += [text for text in texts if text and not comparison.differs(right, text)]


def _tensors_check(gguf: WholeGguf, twin: Twin) -> Check:
    if not twin.faults:
        return {"result": "passed", "count": len(gguf.tensors)}
    listed = "; ".join(f"{name} {fault}" for name, fault in list(twin.faults.items())[:3])
    if len(twin.faults) > 3:
        listed += f". In all, {len(twin.faults)} of {len(gguf.tensors)} tensors differ: is this the right source?"
    return {"result": FAILED, "reason": listed}


def _difference(key: str, found: Settings, wanted: Settings, fails: list[str]) -> Difference:
    has, needs = (gguf_metadata.shown(each[key].value) if key in each else None for each in (found, wanted))
    return {"key": key, "found": has, "wanted": needs, "fails": fails}


def vet(gguf: WholeGguf, original: Original, build: Build, scratch: Path) -> Finding:
    """It takes as much scratch space as the unquantized file. Call `isolation.prepare` first."""
    torch.set_num_threads(1)  # the trials are forks
    source, vocab, tokenizer = original.source, scratch / "vocab.json", scratch / "tokenizer.json"
    pad_vocab.write(source, original.merged, vocab, tokenizer)
    vocabulary = Vocabulary(vocab, tokenizer)
    planned = planning.plan("model", source, original.merged, vocabulary, original.settings, build, scratch)
    found = settings.of_file(gguf)
    metadata_size = planned.metadata.stat().st_size + len(gguf_metadata.encode(gguf.fields, 0))
    twin = Twin(gguf, planned.conversion, metadata_size, build, scratch / gguf.path.name)
    wanted = twin.wanted_ropes | gguf_metadata.read(planned.metadata)
    wanted = settings.for_rows(wanted, len(_items(found, "tokens")) or len(vocabulary.tokens))
    _probe_changed_tokens(planned, found, wanted, build)
    trials, suspects = Trials(build, planned.expected, twin), settings.differing(found, wanted)
    of_text = [key for key in suspects if settings.is_of_tokenizer(key)]
    of_model = [key for key in suspects if key not in of_text]

    # A vocabulary cannot load if the model's keys cannot, so those are right for its trials.
    readable = settings.corrected(found, wanted, of_model)
    checks: Results = trials.on_text(readable)
    culprits, is_text_mended = blame.of_failures(trials.on_text, checks, readable, wanted, of_text)
    mended = settings.corrected(found, wanted, list(culprits))
    for name, key in (("chat_template", "chat_template"), ("special_tokens", "stop_tokens")):
        if original.settings.get(key) and name in checks:
            checks[name].setdefault("limits", []).append(f"the manifest's {key} stands in for the source's")
    checks["tensors"] = _tensors_check(gguf, twin)
    checks |= (on_weights := trials.on_weights(mended))
    further, is_model_mended = blame.of_failures(trials.on_weights, on_weights, mended, wanted, of_model)
    mended = settings.corrected(mended, wanted, list(further))
    if subtle := blame.of_changed_outputs(trials, mended, wanted, [key for key in of_model if key not in further]):
        checks["settings"] = {"result": FAILED, "reason": "A value is not the source's, and that changes the output."}
    culprits |= further | {key: ["settings"] for key in subtle}

    verdict = Verdict(
        file=str(gguf.path),
        source=source.source,
        commit=source.commit,
        passed=False,
        repairable=bool(culprits) and is_text_mended and is_model_mended and not twin.faults,
        checks=checks,
        differences=[
            _difference(key, found, wanted, culprits.get(key, []))
            for key in suspects
            if key in culprits or (key in of_model and key in found and key in wanted)
        ],
    )
    if "loading" not in checks:
        _measure(gguf, trials, verdict)
    verdict["passed"] = not blame.failing(checks)
    return Finding(verdict, settings.corrected(mended, wanted, subtle))


def _measure(gguf: WholeGguf, trials: Trials, verdict: Verdict) -> None:
    try:
        embeds, distance = trials.distance(gguf.path, measures=gguf.is_quantized)
    except UserError as error:
        verdict["checks"]["loading"], verdict["repairable"] = failure(error), False
        return
    if distance is not None:
        verdict["cosine" if embeds else "kl_divergence"] = round(distance, 6)


def repair(gguf: WholeGguf, finding: Finding, build: Build, target: Path) -> None:
    """The checks have passed on this metadata and on these tensors, so the copy need only be seen to run."""
    ropes = dict.fromkeys(settings.vectors(settings.of_file(gguf))) | settings.vectors(finding.mended)
    gguf.copy(target, settings.fields(finding.mended), ropes)

    def run() -> None:
        with Model(build, target) as model:
            if not finite(model.outputs(model.tokenize("Hello there", add_special=True))):
                raise UserError("The corrected copy gives outputs that are not finite.", "Make the file again.")

    isolation.call(run)
