"""Token ids, the padded vocabulary, special tokens and templates."""

import json
import re
from ast import literal_eval
from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import families
import stages
import tiny_models
from families import CHAT_TOKENS, UNSEEN, byte_level, editing, pieces, split
from ggufmake.llama import template
from ggufmake.llama.build import Build
from tiny_models import CHATML, edit_json, write_json

SHORT_FORMS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD, SIGNS, SPACES = r"[^\r\n\p{L}\p{N}]?\p{L}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
CLAUSE = r" ?[^(\s|[.,!?…。，、।۔،])]+"
EACH_DIGIT = pre_tokenizers.Digits(individual_digits=True)


def either(*patterns):
    return split("|".join(patterns))


def cased(digits, ending=""):
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{ending}" for letters in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"))
    return either(*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES)


def byte_step(use_regex=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)


# Each as its family's tokenizer.json has it.
PRE_TOKENIZERS = {
    "gpt-2": [byte_step(True)],
    "starcoder": [EACH_DIGIT, byte_step(True)],
    "llama 3": [either(SHORT_FORMS, WORD, THREE_DIGITS, SIGNS, SPACES), byte_step()],
    "dbrx": [either(SHORT_FORMS, WORD, THREE_DIGITS, SIGNS, SPACES), byte_step()],
    "qwen 2": [either(SHORT_FORMS, WORD, DIGIT, SIGNS, SPACES), byte_step()],
    "qwen 3.5": [
        either(SHORT_FORMS, r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES),
        byte_step(),
    ],
    "gpt-4o": [cased(THREE_DIGITS, f"{SHORT_FORMS}?"), byte_step()],
    "tekken": [cased(DIGIT), byte_step()],
    "seed coder": [either(SHORT_FORMS, WORD, DIGIT, r" ?[^\s\p{L}\p{N}\r\n]+", SPACES), byte_step()],
    "bloom": [split(CLAUSE), byte_step()],
    "viking": [split(CLAUSE), EACH_DIGIT, byte_step()],
    "falcon": [pre_tokenizers.Punctuation("contiguous"), byte_step(True), pre_tokenizers.Digits(), split("[0-9]{3}")],
    "deepseek coder": [
        *map(split, (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+")),
        EACH_DIGIT,
        byte_step(),
    ],
    "deepseek 3": [
        split(THREE_DIGITS),
        split("[一-龥぀-ゟ゠-ヿ]+"),
        either(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*", SPACES),
        byte_step(),
    ],
}


def trained(steps, size=1500, alphabet=True, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    letters = pre_tokenizers.ByteLevel.alphabet() if alphabet else []
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=CHAT_TOKENS, initial_alphabet=letters, show_progress=False
    )
    tokenizer.train_from_iterator(tiny_models.corpus(), trainer)
    return tokenizer


def model_with(folder, tokenizer, **options):
    return families.save(folder / "source", tokenizer=partial(byte_level, tokenizer=tokenizer), **options)


def assert_same_ids(built, tokenizer, texts=UNSEEN):
    with built.loaded(vocab_only=True) as model:
        for text in texts:
            assert model.tokenize(text, add_special=True) == tokenizer.encode(text).ids, text


def add_tokens(source, *tokens):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(list(tokens))
    tokenizer.save(str(source / "tokenizer.json"))
    return [tokenizer.token_to_id(token) for token in tokens]


def rendered(built, **options):
    with built.loaded(vocab_only=True) as model:
        return template.render(Build(), model, [{"role": "user", "content": "Hi"}], **options)


@pytest.fixture
def source(tmp_path):
    return families.save(tmp_path / "source")


@pytest.fixture
def roomy(tmp_path):
    """A model with spare rows."""
    return families.save(tmp_path / "source", spare_rows=8)


@pytest.mark.parametrize("family", PRE_TOKENIZERS)
def test_a_freshly_trained_bpe_gives_the_same_ids(family, tmp_path):
    tokenizer = trained(PRE_TOKENIZERS[family], ignore_merges=family in ("llama 3", "tekken"))
    built, texts = stages.build(model_with(tmp_path, tokenizer)), UNSEEN + families.shuffled_texts(100)
    if family == "deepseek coder":
        assert "non-ASCII spaces" in built.checks["token_ids"]["limits"][0]
        texts = [text for text in texts if not re.search("[\u2003\u3000]", text)]
    assert_same_ids(built, tokenizer, texts)


@pytest.mark.parametrize("whole_words", [True, False])
def test_a_word_that_no_merge_reaches_follows_ignore_merges(whole_words, tmp_path):
    definition = json.loads(trained(PRE_TOKENIZERS["llama 3"], ignore_merges=whole_words).to_str())
    definition["model"]["vocab"]["Ġzyzzyva"] = len(definition["model"]["vocab"])
    tokenizer = Tokenizer.from_str(json.dumps(definition))
    assert_same_ids(stages.build(model_with(tmp_path, tokenizer)), tokenizer, [" zyzzyva"])


def test_a_bpe_that_lacks_some_bytes_gives_the_same_ids(tmp_path):
    tokenizer = trained(PRE_TOKENIZERS["gpt-2"], alphabet=False)
    assert_same_ids(stages.build(model_with(tmp_path, tokenizer)), tokenizer)


def test_calm2s_shape_gives_the_same_ids(tmp_path):
    source = tiny_models.calm2_twin(tmp_path / "source", width=64, feed_forward=96)
    built = stages.build(source)
    assert_same_ids(built, Tokenizer.from_file(str(source / "tokenizer.json")), UNSEEN + families.shuffled_texts(100))
    assert "NFC" in built.checks["token_ids"]["limits"][0]


def test_a_pre_tokenizer_that_llama_cpp_lacks_is_refused_with_the_smallest_text(tmp_path):
    tokenizer = trained([either(r"\p{N}{1,5}", r"\p{L}+ ?", r"[^\p{L}\p{N}]"), byte_step()], size=700)
    source = model_with(tmp_path, tokenizer)
    text, ours, theirs = map(
        literal_eval, re.search(r"text (.*) is (.*) in the source and (.*) in", stages.refusal(source)).groups()
    )
    assert len(text) <= 4 and tokenizer.encode(text).ids == ours != theirs


def test_a_difference_can_be_accepted_and_the_manifest_says_so(tmp_path):
    source = families.save(tmp_path / "source", tokenizer=partial(pieces, files=["tokenizer.json"]))
    edit_json(source / "tokenizer.json", normalizer={"type": "Lowercase"}, pre_tokenizer=None)
    assert "accept: [token_ids]" in stages.refusal(source)
    assert stages.Built(source).convert(accept=["token_ids"]).checks["token_ids"]["result"].startswith("failed")


def test_sentencepiece_without_byte_fallback_is_refused_before_llama_cpp_can_abort(tmp_path):
    source = families.save(tmp_path / "source", tokenizer=partial(pieces, byte_fallback=False))
    assert "no byte fallback" in stages.refusal(source)


def test_a_unigram_tokenizer_gives_the_same_ids(tmp_path):
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=500, special_tokens=[*CHAT_TOKENS, "<unk>"], unk_token="<unk>", show_progress=False
    )
    tokenizer.train_from_iterator(tiny_models.corpus(), trainer)
    assert_same_ids(stages.build(model_with(tmp_path, tokenizer)), tokenizer, ["It is 12 o'clock in 京都"])


def test_older_tokenizer_files_give_the_same_ids(source):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.model.save(str(source))
    (source / "tokenizer.json").unlink()
    edit_json(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", extra_special_tokens=CHAT_TOKENS)
    assert_same_ids(stages.build(source), tokenizer, [*UNSEEN, "<|im_start|>a"])


def test_tokenizer_files_as_transformers_4_wrote_them_give_the_same_ids(roomy):
    with editing(roomy / "tokenizer.json") as definition:
        definition["model"]["merges"] = [" ".join(pair) for pair in definition["model"]["merges"]]
        added = {str(token["id"]): token for token in definition["added_tokens"]}
    added["600"] = {"content": "<tool>", "special": True}
    eos = {"__type": "AddedToken", "content": "<|im_end|>", "lstrip": False}
    edit_json(roomy / "tokenizer_config.json", added_tokens_decoder=added, eos_token=eos)
    built = stages.build(roomy)
    assert_same_ids(built, Tokenizer.from_file(str(roomy / "tokenizer.json")))
    with built.loaded() as model:
        assert model.tokenize("<tool>") == [600] and model.stops(2)


@pytest.mark.parametrize("tokenizer", [byte_level, pieces])
def test_another_models_tokenizer_model_is_a_leftover(tokenizer, tmp_path):
    source = families.save(tmp_path / "source", tokenizer=tokenizer)
    (source / "tokenizer.model").write_bytes(families.sentencepiece_model(split_digits=False))
    write_json(source / "added_tokens.json", {"<stale>": 5})
    assert_same_ids(stages.build(source), Tokenizer.from_file(str(source / "tokenizer.json")))


@pytest.mark.parametrize("tokenizer", [byte_level, pieces])
def test_the_gguf_has_the_padded_vocabulary_and_no_text_gives_a_filler(tokenizer, tmp_path):
    built = stages.build(families.save(tmp_path / "source", tokenizer=tokenizer, spare_rows=24))
    vocab = json.loads(built.vocab.read_text())
    with built.loaded() as model:
        assert [model.token_text(number) for number in range(model.vocab_size)] == list(vocab)
        for filler in list(vocab)[-24:]:
            assert max(model.tokenize(f"{filler} {filler}")) < len(vocab) - 24
            assert model.piece(vocab[filler]) == b""


def test_an_ordinary_token_without_a_row_is_refused(tmp_path):
    assert "only 590 rows" in stages.refusal(families.save(tmp_path / "source", spare_rows=-10))


@pytest.mark.parametrize("tokenizer", [byte_level, pieces])
def test_an_unused_placeholder_without_a_row_is_left_out(tokenizer, tmp_path):
    source = families.save(tmp_path / "source", tokenizer=tokenizer)
    (number,) = add_tokens(source, "<image>")
    far = {str(number + 50): {"content": "<video>", "special": True}}
    edit_json(source / "tokenizer_config.json", pad_token="<image>", added_tokens_decoder=far)
    edit_json(source / "config.json", pad_token_id=number)
    with stages.build(source).loaded() as model:
        assert model.vocab_size == number > max(model.tokenize("<image><video>"))


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("tokenizer_config.json", {"eos_token": "<|done|>"}),
        ("generation_config.json", {"eos_token_id": [2, 600]}),
        ("tokenizer_config.json", {"chat_template": CHATML + "<|done|>"}),
        ("tokenizer_config.json", {"chat_template": CHATML + "{{ sep_token }}", "sep_token": "<|done|>"}),
    ],
)
def test_a_token_in_use_without_a_row_is_refused_by_name(file, setting, source):
    add_tokens(source, "<|done|>")
    edit_json(source / file, **setting)
    assert re.search(r"'<\|done\|>' \(id 600\).* no embedding row", stages.refusal(source))


def test_every_eos_in_generation_config_stops(roomy):
    numbers = add_tokens(roomy, "<turn>", "<call>", "<other>")
    edit_json(roomy / "generation_config.json", eos_token_id=[0, *numbers[:2]])
    with stages.build(roomy).loaded() as model:
        assert [number for number in range(model.vocab_size) if model.stops(number)] == [0, 2, *numbers[:2]]


def test_too_many_stop_tokens_are_refused_until_the_config_chooses(roomy):
    numbers = add_tokens(roomy, "<a>", "<b>", "<c>", "<d>")
    edit_json(roomy / "generation_config.json", eos_token_id=numbers)
    message = stages.refusal(roomy)
    assert "'<d>'" in message and "stop_tokens" in message
    assert "'<e>'" in stages.refusal(roomy, stop_tokens=["<e>"])
    with stages.build(roomy, stop_tokens=["<d>", "<b>", "600"]).loaded() as model:
        assert list(map(model.stops, numbers)) == [True, True, False, True]


@pytest.mark.parametrize("family", ["gpt-2", "llama 3"])  # llama.cpp's default is no BOS for one, and one for the other
@pytest.mark.parametrize("layout", ["$A", "<|im_start|> $A"])
def test_bos_is_added_as_tokenizer_json_adds_it(family, layout, tmp_path):
    tokenizer = trained(PRE_TOKENIZERS[family], size=600, ignore_merges=family == "llama 3")
    special = [(token, number) for number, token in enumerate(CHAT_TOKENS)]
    tokenizer.post_processor = processors.TemplateProcessing(single=layout, special_tokens=special)
    source = model_with(tmp_path, tokenizer)
    edit_json(source / "tokenizer_config.json", bos_token="<|im_start|>", add_bos_token=layout == "$A")
    assert_same_ids(stages.build(source), tokenizer)


def test_two_bos_tokens_are_refused(tmp_path):
    tokenizer = trained(PRE_TOKENIZERS["gpt-2"], size=400)
    layout = "<|im_start|> <|im_start|> $A"
    tokenizer.post_processor = processors.TemplateProcessing(single=layout, special_tokens=[("<|im_start|>", 1)])
    assert "one token at each end" in stages.refusal(model_with(tmp_path, tokenizer))


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "a list", "the config"])
def test_a_template_reaches_the_gguf_from(place, source):
    text, settings = "{% for m in messages %}《{{ m.content }}》{% endfor %}", {}
    if place == "a list":
        named = [{"name": "tool_use", "template": CHATML}, {"name": "default", "template": text}]
        edit_json(source / "tokenizer_config.json", chat_template=named)
    elif place == "the config":
        settings = {"chat_template": text}
    else:
        (source / "tokenizer_config.json").unlink()
        (source / place).write_text(text if place.endswith("jinja") else json.dumps({"chat_template": text}))
    with stages.build(source, **settings).loaded() as model:
        assert model.metadata("tokenizer.chat_template") == text


def test_a_template_gets_the_special_tokens_that_transformers_gives_it(source):
    text = "\n  {% if true %}{{ bos_token }}{{ pad_token }}{{ turn_token }}{{ eos_token }}{% endif %}"
    extra = {"turn_token": "<|im_start|>"}
    edit_json(
        source / "tokenizer_config.json", chat_template=text, pad_token="<|endoftext|>", extra_special_tokens=extra
    )
    assert rendered(stages.build(source)) == "\n<|endoftext|><|im_start|><|im_end|>"


def test_a_template_gets_the_eos_that_only_config_json_names(source):
    write_json(source / "tokenizer_config.json", {})
    assert rendered(stages.build(source, chat_template="{{ messages[0].content + eos_token }}")) == "Hi<|im_end|>"


def test_a_template_may_reject_a_system_message_and_mark_generations(source):
    text = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    assert stages.build(source, chat_template=text).checks["chat_template"]["conversations"] == 3


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("{% for m in messages %}", "transformers cannot render"),
        ("{{ messages[0].content | wordwrap(3) }}", "llama.cpp cannot render"),
        ("{{ messages[0].content[:3] | length }}{{ 'ß' | upper }}", "in transformers and"),
    ],
)
def test_a_template_that_does_not_render_alike_is_refused(text, fault, source):
    assert fault in stages.refusal(source, chat_template=text)
