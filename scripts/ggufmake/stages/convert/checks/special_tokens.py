"""Proves that the GGUF adds the tokens that the source adds, and stops where it stops."""

from ggufmake.errors import UserError
from ggufmake.llama.runtime import Model
from ggufmake.llama.tokens import CONTROL
from ggufmake.manifest import Check
from ggufmake.source.stop_tokens import CHOOSE
from ggufmake.source.vocabulary import Vocabulary


def check(model: Model, vocabulary: Vocabulary, stops: list[int], ending_tokens: set[int]) -> Check:
    """llama.cpp stops at the `ending_tokens` even in the best file."""
    before, after = vocabulary.added_around()
    after = after if model.embeds or model.decoder_start is not None else []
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
    for number in sorted({*extra} - ending_tokens):
        if number < len(vocabulary.tokens) and vocabulary.types[number] != CONTROL:
            raise UserError(f"llama.cpp stops at {vocabulary.describe(number)}, which is ordinary text.", CHOOSE)
    return {
        "bos_tokens_added": len(before),
        "eos_tokens_added": len(after),
        "stop_tokens": [vocabulary.tokens[number] for number in stops],
        "also_stops_at": [vocabulary.tokens[number] for number in extra],
    }
