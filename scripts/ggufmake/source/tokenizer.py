"""The source's tokenizer as the `tokenizers` library runs it: the reference for every token id.

transformers' AutoTokenizer rebuilds some tokenizers and drops steps, so it is used only where nothing else can be.
"""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors
lazy from google.protobuf.message import DecodeError
lazy from sentencepiece import sentencepiece_model_pb2
lazy from transformers import AutoTokenizer

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.source import view
from ggufmake.source.snapshot import Snapshot

FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")


def named_tokens(snapshot: Snapshot) -> dict[str, str]:
    """The text of each special token, by role."""
    config = snapshot.json("tokenizer_config.json")
    legacy = snapshot.json("special_tokens_map.json")
    # transformers lets the older file win, unless the config is of the kind that replaced it.
    settings = legacy | config if "added_tokens_decoder" in config else config | legacy
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings = extra | settings
    texts = {key: entry.get("content") if isinstance(entry, dict) else entry for key, entry in settings.items()}
    named = {key: text for key, text in texts.items() if re.fullmatch(r"[a-z]\w*_token", key) and isinstance(text, str)}
    return {key.removesuffix("_token"): text for key, text in named.items() if text}


def load(snapshot: Snapshot, rows: int) -> Tokenizer:
    declared: dict[int, dict[str, Any]] = {}
    if snapshot.has("tokenizer.json"):
        text = files.read_text(snapshot.path("tokenizer.json"))
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:
            raise UserError(f"{snapshot.path('tokenizer.json')} is damaged ({error}).", "Fetch it again.") from None
        declared = {token["id"]: token for token in json.loads(text).get("added_tokens") or []}
    elif snapshot.has("tokenizer.model"):
        tokenizer = _from_sentencepiece(snapshot)
    else:
        tokenizer = _from_transformers(snapshot)
    if not snapshot.has("tokenizer.json"):
        declared = {number: {"content": text} for text, number in snapshot.json("added_tokens.json").items()}
    tokenizer.no_padding()
    tokenizer.no_truncation()

    configured = snapshot.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    by_id = {int(number): token for number, token in configured.items()}
    declared = by_id | declared if snapshot.has("tokenizer.json") else declared | by_id
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    in_order = [declared[number] for number in sorted(declared) if declared[number]["content"] not in present]
    tokenizer.add_tokens([AddedToken(t["content"], **{key: t.get(key, False) for key in FLAGS}) for t in in_order])
    for number, token in declared.items():
        actual = tokenizer.token_to_id(token["content"])
        if actual != number and min(actual or 0, number) < rows:  # past the last row, an id means nothing
            raise UserError(
                f"The tokenizer files list {token['content']!r} at id {number}, yet they load it at id {actual}.",
                "Make the added tokens' ids follow the vocabulary without a gap, and agree in every tokenizer file.",
            )
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    unmarked = [text for text in named_tokens(snapshot).values() if text not in special]
    tokenizer.add_special_tokens([text for text in unmarked if tokenizer.token_to_id(text) is not None])
    return tokenizer


def _from_sentencepiece(snapshot: Snapshot) -> Tokenizer:
    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(snapshot.path("tokenizer.model").read_bytes())
    except DecodeError:
        raise UserError(
            f"{snapshot.path('tokenizer.model')} is not a SentencePiece model.", "Add the model's tokenizer.json."
        ) from None
    pieces, trainer, rules = proto.pieces, proto.trainer_spec, proto.normalizer_spec
    ids = {piece.piece: number for number, piece in enumerate(pieces)}
    model: Any
    if trainer.model_type == trainer.BPE:
        normal = sorted((piece for piece in pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
        splits = ((piece.piece[:cut], piece.piece[cut:]) for piece in normal for cut in range(1, len(piece.piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        unknown = pieces[trainer.unk_id].piece
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    else:
        model = models.Unigram([(piece.piece, piece.score) for piece in pieces], trainer.unk_id, trainer.byte_fallback)

    config = snapshot.json("tokenizer_config.json")
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if rules.add_dummy_prefix and config.get("add_prefix_space") is not False:
        steps.append(normalizers.Prepend("▁"))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([piece.piece for piece in pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)])
    tokenizer.add_tokens([AddedToken(p.piece, normalized=False) for p in pieces if p.type == p.USER_DEFINED])

    before = [trainer.bos_piece] if config.get("add_bos_token", True) and trainer.bos_piece in ids else []
    after = [trainer.eos_piece] if config.get("add_eos_token") and trainer.eos_piece in ids else []
    special = [(text, ids[text]) for text in before + after]
    tokenizer.post_processor = processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=special)
    return tokenizer


def _from_transformers(snapshot: Snapshot) -> Tokenizer:
    if not any(
        all(map(snapshot.has, names))
        for names in (["vocab.txt"], ["vocab.json", "merges.txt"], ["tekken.json"], ["spiece.model"])
    ):
        raise UserError(
            f"{snapshot.source} has no tokenizer.json, tokenizer.model, tekken.json, vocab.txt, or vocab.json with "
            "merges.txt.",
            "Copy the tokenizer files from the base model. A tokenizer written as Python code is never run.",
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = view.create(snapshot, Path(scratch) / "view")
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
        except Exception as error:
            raise UserError(
                f"transformers cannot build the tokenizer of {snapshot.source}: {error}",
                "Add the model's tokenizer.json. A tokenizer written as Python code is never run.",
            ) from None
