"""The tokens at which a source ends its replies."""

from typing import Any

from ggufmake.errors import UserError
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.tokenizer import named_tokens
from ggufmake.source.vocabulary import Vocabulary

CHOOSE = "List the tokens that should stop generation under `stop_tokens` in the model's entry."


def _ids(value: Any) -> list[int]:
    return [number for number in (value if isinstance(value, list) else [value]) if isinstance(number, int)]


def find(snapshot: Snapshot, vocabulary: Vocabulary, chosen: list[str] | None) -> list[int]:
    """The ids that end generation. The first becomes the GGUF's EOS."""
    known, rows = vocabulary.ids | vocabulary.rowless, len(vocabulary.tokens)
    if chosen:
        for text in chosen:
            if text not in known and not (text.isdecimal() and int(text) < rows):
                raise UserError(f"stop_tokens lists {text!r}, which is not a token of this model.", CHOOSE)
        stops = [int(text) if text.isdecimal() else known[text] for text in chosen]
    else:
        eos = named_tokens(snapshot).get("eos")
        listed = _ids(snapshot.json("generation_config.json").get("eos_token_id"))
        stops = listed or _ids(snapshot.text_config().get("eos_token_id"))
        if eos and eos not in known:
            raise UserError(f"The EOS token {eos!r} is not in the vocabulary, so it has no embedding row.", CHOOSE)
        # An id that names no token is a config class's default. Nothing can generate it.
        real = {*vocabulary.known.values(), *vocabulary.rowless.values()}
        stops = [number for number in [*([known[eos]] if eos else []), *stops] if number in real]
    for number in stops:
        if number >= rows:
            raise UserError(
                f"The stop token {vocabulary.describe(number)} has no embedding row: the model has {rows}.",
                f"The model can never end its reply with it. Resize the embedding and train it again. Or: {CHOOSE}",
            )
    return list(dict.fromkeys(stops))
