"""Makes the GGUF add the tokens that the source adds and stop where it stops, then proves that it does."""

from typing import Any

from ggufmake.errors import UserError
from ggufmake.llama.converter import Conversion
from ggufmake.llama.runtime import Model
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.tokenizer import named_tokens
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.token_tables import PREFIX
from ggufmake.stages.convert.checks.tokenizer_limits import strips_like_phi_3

SPARE_STOP_SLOTS = ("eot_token_id", "eom_token_id")
CHOOSE = "List the tokens that should stop generation under `stop_tokens` in the model's entry."


def _ids(value: Any) -> list[int]:
    return [number for number in (value if isinstance(value, list) else [value]) if isinstance(number, int)]


def stop_tokens(snapshot: Snapshot, vocabulary: Vocabulary, chosen: list[str] | None) -> list[int]:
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


def _added_around(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    encoding = vocabulary.tokenizer.encode("a")
    text = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None] or [0]
    return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]


def settle(conversion: Conversion, snapshot: Snapshot, vocabulary: Vocabulary, stops: list[int]) -> None:
    before, after = _added_around(vocabulary)
    rows = len(vocabulary.tokens)
    if len(before) > 1 or len(after) > 1 or any(number >= rows for number in before + after):
        added = ", ".join(vocabulary.describe(number) for number in before + after)
        raise UserError(
            f"The tokenizer adds {added} to every text.",
            "A GGUF can add one token at each end, and each needs an embedding row. Repair its post_processor.",
        )
    for key in conversion.names(PREFIX):
        # The converter takes some from ids out of range, and has others fixed for one model of a family.
        if key.endswith("_token_id") and conversion.get(key) not in vocabulary.added:
            conversion.set(key, None)
    named_bos = vocabulary.ids.get(named_tokens(snapshot).get("bos", ""))
    bos = next(
        (n for n in [*before, named_bos, conversion.get(PREFIX + "bos_token_id"), *stops] if n is not None), None
    )
    conversion.set(PREFIX + "bos_token_id", bos)
    conversion.set(PREFIX + "eos_token_id", next(iter(after + stops), None))
    conversion.set(PREFIX + "add_bos_token", bool(before))
    conversion.set(PREFIX + "add_eos_token", bool(after))
    for slot in SPARE_STOP_SLOTS:
        conversion.set(PREFIX + slot, None)
    if conversion.get(PREFIX + "model") == "gpt2":  # some pre-tokenizers would rewrite " ." in decoded text
        clean = snapshot.json("tokenizer_config.json").get("clean_up_tokenization_spaces")
        conversion.set(PREFIX + "clean_spaces", clean is True)
    conversion.set("general.name", _name(conversion.get("general.name"), vocabulary))


def _name(name: str, vocabulary: Vocabulary) -> str:
    """llama.cpp drops spaces after special tokens if the model's name has "phi-3" in it, and only then."""
    wanted = strips_like_phi_3(vocabulary.definition)
    for trigger in ("phi-3", "phi3"):
        while (place := name.lower().find(trigger)) >= 0:
            if wanted:
                return name
            name = f"{name[: place + 3]} {name[place + len(trigger) - 1 :]}"
    return f"{name} (Phi-3 tokenizer)" if wanted else name


def fill_stop_slots(conversion: Conversion, model: Model, vocabulary: Vocabulary, stops: list[int]) -> None:
    """Besides EOS, llama.cpp stops at some spellings by itself. The rest need one of two spare slots."""
    if model.embeds:
        return
    if not stops:
        raise UserError("The source names no EOS token, and llama.cpp would stop at an ordinary one.", CHOOSE)
    unknown = [number for number in stops if not model.stops(number)]
    if len(unknown) > len(SPARE_STOP_SLOTS):
        listed = ", ".join(vocabulary.describe(number) for number in stops)
        raise UserError(f"The source stops at {listed}, but a GGUF holds only three stop tokens.", CHOOSE)
    for slot, number in zip(SPARE_STOP_SLOTS, unknown, strict=False):
        conversion.set(PREFIX + slot, number)


def check(model: Model, vocabulary: Vocabulary, stops: list[int]) -> dict[str, Any]:
    before, after = _added_around(vocabulary)
    if (actual := model.tokenize("a", add_special=True)) != (expected := before + model.tokenize("a") + after):
        raise UserError(
            f"With its special tokens, 'a' is {actual} in llama.cpp where the source's rule gives {expected}.",
            "llama.cpp fixes that rule for this kind of tokenizer. Check the post_processor in tokenizer.json.",
        )
    stops = [] if model.embeds else stops
    for number in stops:
        if not model.stops(number):
            raise UserError(f"llama.cpp does not stop at {vocabulary.describe(number)}.", CHOOSE)
    extra = [
        number for number in range(model.vocab_size if stops else 0) if model.stops(number) and number not in stops
    ]
    return {
        "bos_tokens_added": len(before),
        "eos_tokens_added": len(after),
        "stop_tokens": [vocabulary.tokens[number] for number in stops],
        "also_stops_at": [vocabulary.tokens[number] for number in extra],
    }
