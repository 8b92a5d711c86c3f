"""Stage: writes a vocabulary with exactly one token for each row of the embedding."""

import json
from pathlib import Path

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.source import finetuned, weights
from ggufmake.source import tokenizer as source_tokenizer
from ggufmake.source.snapshot import Snapshot


def filler(row: int) -> str:
    """No text gives this token: every tokenizer rewrites or splits on the space before it looks a token up."""
    return f"[PAD {row}]"


def run(snapshot: Path, adapter: list[Path], vocab: Path, tokenizer: Path) -> None:
    """Write the padded vocab.json, and the reference tokenizer that its ids come from."""
    write(*finetuned.load(snapshot, adapter), vocab, tokenizer)


def write(source: Snapshot, merged: Snapshot | None, vocab: Path, tokenizer: Path) -> None:
    rows = weights.embedding_rows(source, merged)
    reference = source_tokenizer.load(source, rows)
    added = reference.get_added_tokens_decoder()
    by_id: dict[int, str] = {}
    for text, number in reference.get_vocab(with_added_tokens=False).items():
        if number >= rows and number not in added:
            raise UserError(
                f"The tokenizer's ordinary token {text!r} has id {number}, but the embedding has only {rows} rows.",
                "The tokenizer is not this model's. Use the one that it was trained with.",
            )
        if by_id.setdefault(number, text) != text:
            raise UserError(f"The tokens {text!r} and {by_id[number]!r} share id {number}.", "Repair the tokenizer.")
    by_id |= {number: token.content for number, token in added.items()}
    padded = {by_id.get(row, filler(row)): row for row in range(rows)}
    if len(padded) != rows:
        twice = next(text for row, text in by_id.items() if padded.get(text, row) != row)
        raise UserError(f"The token {twice!r} has two ids.", "Repair the tokenizer.")
    files.write_text(vocab, json.dumps(padded, ensure_ascii=False, indent=0) + "\n")
    files.write_text(tokenizer, reference.to_str())
