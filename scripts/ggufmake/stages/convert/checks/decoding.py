"""Proves that llama.cpp prints each token as the source's tokenizer does."""

from ggufmake.llama.runtime import Model
from ggufmake.llama.tokens import NORMAL, USER_DEFINED
from ggufmake.manifest import Check
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.outcome import Failure


def _letters(text: str) -> str:
    """Decoders differ in the spaces that they keep at the start of a text, which a lone token is."""
    return "".join(text.replace("▁", " ").split())


def check(model: Model, vocabulary: Vocabulary, control_tokens: set[int]) -> Check:
    """No file can make llama.cpp print the `control_tokens`: it knows some by their spelling."""
    added = {n: token["content"] for n, token in vocabulary.added.items() if vocabulary.types[n] == USER_DEFINED}
    ordinary = [n for n, kind in enumerate(vocabulary.types) if kind == NORMAL and n not in vocabulary.added]
    ordinary = ordinary if vocabulary.definition.get("decoder") else []
    expected = added | dict(zip(ordinary, vocabulary.tokenizer.decode_batch([[n] for n in ordinary]), strict=True))
    hidden = []
    if (last := max(vocabulary.known.values())) >= model.vocab_size:
        raise Failure(f"The file lacks the token {vocabulary.describe(last)}.", "Convert the model again.")
    for number, text in expected.items():
        printed = model.piece(number, special=False).decode(errors="replace")
        if "\ufffd" in text or model.stops(number) or _letters(printed) == _letters(text):
            continue
        if printed or number not in control_tokens:
            raise Failure(
                f"llama.cpp prints {vocabulary.describe(number)} as {printed!r}, and the source as {text!r}.",
                "Check that the decoder in tokenizer.json is the one that belongs to this vocabulary.",
            )
        hidden.append(text)
    limits = [f"llama.cpp knows {', '.join(hidden[:8])} as control tokens, and does not print them"] if hidden else []
    return {"tokens": len(expected), "limits": limits}
