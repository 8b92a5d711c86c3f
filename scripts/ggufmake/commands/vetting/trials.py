"""Runs the checks on a file with one set of metadata or another, each time in a process that may crash."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from ggufmake.commands.vetting import settings
from ggufmake.commands.vetting.settings import Settings
from ggufmake.commands.vetting.twin import Twin
from ggufmake.commands.vetting.verdict import FAILED
from ggufmake.errors import UserError
from ggufmake.llama import isolation, whole_gguf
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import LONG_ROPE
from ggufmake.llama.runtime import Model, finite
from ggufmake.manifest import Check
from ggufmake.stages.convert.checks import logits, positions, probes, suite
from ggufmake.stages.convert.checks.expectations import Expectations
from ggufmake.stages.convert.checks.outcome import NotRun

Results = dict[str, Check]
MEASURED_TOKENS = 256


def failure(error: UserError) -> Check:
    """Without the remedy, which is for someone who builds the file."""
    return {"result": FAILED, "reason": str(error).rpartition("\n")[0]}


def _run(checks: suite.Checks, results: Results) -> Results:
    for name, check in checks:
        try:
            results[name] = {"result": "passed", **check()}
        except NotRun as reason:
            results[name] = {"result": "not run", "reason": str(reason)}
        except UserError as error:
            results[name] = failure(error)
    return results


class Trials:
    def __init__(self, build: Build, expected: Expectations, twin: Twin) -> None:
        self._build, self._expected, self._twin = build, expected, twin

    def _apart[Result](self, function: Callable[[], Result]) -> Result:
        """What transformers computes there comes back, so that it runs only once on each text."""
        remembered = self._expected.reference.remembered

        def with_threads() -> tuple[Result, dict[str, logits.Values]]:
            torch.set_num_threads(self._build.threads)
            return function(), remembered

        result, computed = isolation.call(with_threads)
        remembered.update(computed)
        return result

    def _results(self, function: Callable[[], Results]) -> Results:
        try:
            return self._apart(function)
        except UserError as error:
            return {"loading": failure(error)}

    def on_text(self, tried: Settings) -> Results:
        path = self._twin.path.with_name("tokenizer.gguf")
        path.write_bytes(whole_gguf.header(Ggml(self._build), settings.fields(tried), []))

        def checks() -> Results:
            results: Results = {}
            with Model(self._build, path, vocab_only=True) as model:
                return _run(suite.on_text(self._build, model, self._expected, results), results)

        return self._results(checks)

    def on_weights(self, tried: Settings) -> Results:
        def checks() -> Results:
            with Model(self._build, file := self._twin.wear(tried)) as model:
                return _run(suite.on_weights(self._build, file, model, self._expected), {})

        return self._results(checks)

    def fingerprint(self, tried: Settings) -> str | None:
        """Of the outputs, near and far. The arithmetic is the same each time, so the least change shows."""

        def outputs() -> str:
            with Model(self._build, file := self._twin.wear(tried)) as model:
                found = [model.outputs(tokens := logits.prompt(model, self._expected.vocabulary))]
                if model.embeds:
                    found.append(model.embedding(tokens))
                elif positions.applies_to(self._expected):
                    with suppress(NotRun):
                        found.append(
                            positions.Probe(self._expected).in_llama_cpp(self._build, file, model.architecture)
                        )
                # It decides at which context size the long rope sets in, and the far probe overrides it.
                switch = model.metadata(f"{model.architecture}.rope.scaling.original_context_length")
            digest = hashlib.sha256(b"".join(values.tobytes() for values in found)).hexdigest()
            return f"{digest} {switch}" if LONG_ROPE in tried else digest

        with suppress(UserError):
            return self._apart(outputs)
        return None

    def distance(self, file: Path, measures: bool) -> tuple[bool, float | None]:
        """Runs the file itself. Returns whether it embeds and, if asked, its cosine or else its KL divergence."""
        expected = self._expected

        def measure() -> tuple[bool, float | None]:
            length = min(MEASURED_TOKENS, expected.context_length or MEASURED_TOKENS) if measures else 2
            tokens = expected.vocabulary.encode(probes.long_text(), add_special=True)[:length]
            with Model(self._build, file) as model:
                if not finite(actual := model.outputs(tokens)):
                    raise UserError("Its outputs are not finite.", "Use another file.")
                if not (measures and expected.reference.exists):
                    return model.embeds, None
                exact = expected.reference.outputs(tokens, model.embeds)
                theirs = torch.from_numpy(logits.without_spare_rows(exact, model, expected.vocabulary))
                if model.embeds:
                    return True, float(torch.cosine_similarity(torch.from_numpy(actual), theirs).mean())
            log_q, log_p = torch.from_numpy(actual).log_softmax(1), theirs.log_softmax(1)
            return False, max(0.0, float((log_p.exp() * (log_p - log_q)).sum(1).mean()))

        return self._apart(measure)
