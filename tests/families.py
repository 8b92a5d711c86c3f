"""Tiny models of the families that people convert, built and saved by transformers itself."""

import io
import json
import random
import unicodedata
from contextlib import contextmanager
from functools import cache

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentencepiece import sentencepiece_model_pb2
from tokenizers import (
    BertWordPieceTokenizer,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

import tiny_models
from tiny_models import CHATML, write_json

torch.set_num_threads(1)  # a fork cannot use its parent's thread pool

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Not in any probe, so that agreeing on these is evidence of its own.
UNSEEN = [
    "It's 12345 o'clock  in 京都,\r\n\tWE'LL pay €9.50 for 2  cafés 🎉!",
    "x  = {'aB': 100000}\n\n\n  y+=1//2\n",
    "  Привет 세계 42  ",
]


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


@cache
def _byte_level(special):
    return tiny_models.byte_level_bpe(list(special), size=600).to_str()


def byte_level(folder, tokenizer=None, special=tuple(CHAT_TOKENS), **config):
    tokenizer = tokenizer or Tokenizer.from_str(_byte_level(special))
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"eos_token": "<|im_end|>", "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    write_json(folder / "tokenizer_config.json", names | config)
    return tokenizer.get_vocab_size()


@cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny_models.corpus()),
        model_writer=model,
        **{
            "model_type": "bpe",
            "vocab_size": 900,
            "byte_fallback": True,
            "split_digits": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "allow_whitespace_only_pieces": True,
            "minloglevel": 2,
            "num_threads": 1,
        }
        | options,
    )
    return model.getvalue()


def pieces(folder, files=("tokenizer.model", "tokenizer.json"), style="legacy", added=(), **options):
    """A SentencePiece BPE. tokenizer.json has Llama 2's style ("legacy"), Mistral's ("first") or Gemma's ("never")."""
    folder.mkdir(exist_ok=True)
    proto = sentencepiece_model(add_dummy_prefix=style != "never", **options)
    processor = sentencepiece.SentencePieceProcessor(model_proto=proto)
    vocab = {processor.id_to_piece(number): number for number in range(len(processor))}
    halves = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
    merges = [pair for pair in halves if all(half in vocab for half in pair)]
    fallback = options.get("byte_fallback", True)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=fallback))
    if style == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prefix = [normalizers.Prepend("▁")] if style == "legacy" else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    if "tokenizer.json" in files:
        tokenizer.save(str(folder / "tokenizer.json"))
    if "tokenizer.model" in files:
        (folder / "tokenizer.model").write_bytes(proto)
    template = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content | trim }} [/INST]{{ eos_token }}{% endfor %}"
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "tokenizer_class": "LlamaTokenizer"}
    write_json(folder / "tokenizer_config.json", names | {"add_bos_token": True, "chat_template": template})
    return tokenizer.get_vocab_size()


def byte_level_with_ends(folder):
    """As RoBERTa's, it puts a token at each end of a text."""
    tokenizer = Tokenizer.from_str(_byte_level(("<pad>", "<s>", "</s>")))
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1), add_prefix_space=False)
    ends = {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
    return byte_level(folder, tokenizer, chat_template=None, **ends)


def unigram_with_ends(folder):
    """As XLM-RoBERTa's."""
    folder.mkdir(exist_ok=True)
    proto = sentencepiece_model(
        model_type="unigram",
        vocab_size=560,
        byte_fallback=False,
        normalization_rule_name="nmt_nfkc",
        remove_extra_whitespaces=True,
        hard_vocab_limit=False,
    )
    parsed = sentencepiece_model_pb2.ModelProto.FromString(proto)
    scored = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")] + [
        (p.piece, p.score) for p in parsed.pieces[3:]
    ]
    tokenizer = Tokenizer(models.Unigram(scored, 3))
    steps = [
        normalizers.Precompiled(parsed.normalizer_spec.precompiled_charsmap),
        normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""),
    ]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens([name for name, _ in scored[:4]])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "sentencepiece.bpe.model").write_bytes(proto)
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"})
    return tokenizer.get_vocab_size()


def wordpiece(folder):
    folder.mkdir(exist_ok=True)
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep", "unk", "mask")}
    tokenizer = BertWordPieceTokenizer()
    texts = filter(str.isascii, tiny_models.corpus())
    tokenizer.train_from_iterator(texts, 900, special_tokens=[*special.values()], show_progress=False)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", special | {"tokenizer_class": "BertTokenizer"})
    return tokenizer.get_vocab_size()


def network(name, rows, **settings):
    """Its weights are large enough for attention to matter, and no norm or bias is left at its neutral value."""
    builder = getattr(transformers, name)
    sizes = {} if name.startswith("GPT2") else SIZES
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    model = builder(builder.config_class(**sizes | ids | {"vocab_size": rows} | settings)).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = noise / 8 if parameter.ndim > 1 else parameter.data + noise / 8
    return model


def save(folder, name="LlamaForCausalLM", tokenizer=byte_level, spare_rows=0, stored=torch.float32, **settings):
    rows = tokenizer(folder) + spare_rows
    network(name, rows, **settings).to(stored).save_pretrained(folder)
    return folder


@contextmanager
def editing_weights(folder, name="model.safetensors"):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    yield weights
    save_file(weights, folder / name)


@contextmanager
def editing(path):
    content = json.loads(path.read_text())
    yield content
    write_json(path, content)


def shuffled_texts(count, seed=1):
    """Scraps of the training text, cut and joined at random."""
    chooser, text = random.Random(seed), unicodedata.normalize("NFC", " ".join(tiny_models.corpus()[:60] + UNSEEN))
    scraps = (text[start : start + chooser.randint(1, 9)] for start in iter(lambda: chooser.randrange(len(text)), None))
    return ["".join(next(scraps) for _ in range(5)) for _ in range(count)]
