"""Makes the GGUF add the tokens that the source adds, and stop where it stops."""

from ggufmake.errors import UserError
from ggufmake.llama.converter import Conversion
from ggufmake.llama.converter_settings import RANK_POOLING
from ggufmake.llama.runtime import Model
from ggufmake.llama.tokens import CONTROL, PREFIX, USER_DEFINED
from ggufmake.source.snapshot import Snapshot
from ggufmake.source.stop_tokens import CHOOSE
from ggufmake.source.tokenizer import named_tokens
from ggufmake.source.vocabulary import Vocabulary
from ggufmake.stages.convert.checks.tokenizer_limits import strips_like_phi_3

SPARE_STOP_SLOTS = ("eot_token_id", "eom_token_id")


def settle(conversion: Conversion, snapshot: Snapshot, vocabulary: Vocabulary, stops: list[int]) -> None:
    before, after = vocabulary.added_around()
    # Trainers save add_eos_token along with the tokenizer. After a prompt, it would tell the model that all is said.
    after = after if conversion.has_encoder else []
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
    if conversion.get(f"{conversion.architecture}.pooling_type") == RANK_POOLING and after:
        # llama.cpp ends a query with EOS, and then adds a separator unless it is told that there is none.
        around = vocabulary.tokenizer.encode("a", "a").sequence_ids.count(None)
        conversion.set(PREFIX + "add_sep_token", around > len(before) + 2 * len(after))
    for slot in SPARE_STOP_SLOTS:
        conversion.set(PREFIX + slot, None)
    if conversion.get(PREFIX + "model") == "gpt2":  # some pre-tokenizers would rewrite " ." in decoded text
        clean = snapshot.json("tokenizer_config.json").get("clean_up_tokenization_spaces")
        conversion.set(PREFIX + "clean_spaces", clean is True)
    conversion.set("general.name", _name(conversion.get("general.name"), vocabulary))


def mark_added_tokens(conversion: Conversion, vocabulary: Vocabulary, stops: list[int]) -> None:
    """The converter hides any token spelt like <|this|>. transformers prints all that are not marked special."""
    types = list(conversion.get(PREFIX + "token_type"))
    for number in vocabulary.added:
        if vocabulary.types[number] == USER_DEFINED and types[number] in (CONTROL, USER_DEFINED):
            types[number] = CONTROL if number in stops else USER_DEFINED
    conversion.set(PREFIX + "token_type", types)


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
