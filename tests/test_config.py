import pytest

from ggufmake import config
from ggufmake.driver import configuring
from ggufmake.errors import UserError, near
from tiny_models import ALIAS_BOMB

CLEAN = "models:\n  mine:\n    source: lab/mine\n    prompts:\n      - こんにちは\nquants: [q4_k_m, q8_0]\n"


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        path = tmp_path / "my 設定.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return configuring.load([path])

    return loaded


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("q4_k_m", "Q4_K_M").replace("source", "Source").replace("models", "Models"),
        CLEAN.replace("[q4_k_m, q8_0]", "q4_k_m, q8_0"),
        CLEAN.replace("lab/mine", "https://huggingface.co/lab/mine"),
        CLEAN.replace("lab/mine", "https://huggingface.co/lab/mine/tree/main"),
        CLEAN.replace("lab/mine", "hf.co/lab/mine/blob/main/config.json?library=x"),
        CLEAN.replace("lab/mine", "lab/mine/"),
        CLEAN + "llama_cpp:\n",
    ],
)
def test_a_config_as_people_type_it_means_the_same(load, typed):
    assert load(typed).model_dump() == load(CLEAN).model_dump()


def test_an_address_names_its_revision(load):
    entry = load("models: {m: https://huggingface.co/a/b/tree/refs%2Fpr%2F2}").models["m"]
    assert (entry.source, entry.revision, entry.is_folder) == ("a/b", "refs/pr/2", False)


def test_a_set_stands_for_its_types(load):
    def quants(words, more=""):
        return load(f"models: {{m: a/b}}\nquants: {words}\n{more}").quants

    assert quants("Usual, q8_0, q4_k_l") == ["q4_k_m", "q5_k_m", "q8_0", "q4_k_l"]
    assert [len(quants(name)) for name in ("static", "full", "large_heads")] == [11, 24, 5]
    assert quants("mine", "sets: {mine: [q2_k, usual]}") == ["q2_k", "q4_k_m", "q5_k_m", "q8_0"]


def test_a_recipe_keeps_a_name_that_is_also_built_in(load):
    settings = load("models: {m: {source: a/b, recipes: {q4_k_l: 1GB, full: 2GB}}}\nquants: [q4_k_l, full]")
    assert settings.quants == ["q4_k_l", "full"] and not settings.variant("q4_k_l")


def test_a_variant_needs_an_imatrix_if_one_of_its_types_does(load):
    settings = load(CLEAN + "variants: {low: {start: q2_k, pin: {'*.ffn_up': iq2_xxs}}}")
    assert settings.uses_imatrix("mine", "low") and not settings.uses_imatrix("mine", "q2_k_l")


def test_a_misspelt_command_gets_the_nearest_one(work):
    status, output = work.run("stauts")
    assert status == 2 and "Did you mean 'status'?" in output


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("LlamaForCasualLM", "LlamaForCausalLM"),
        ("LamaForCausalLM", "LlamaForCausalLM"),
        ("FooForCausalLM", None),
        ("Q4-K-M", "q4_k_m"),
        ("int4", None),
        ("q9_0", None),
        ("prompt_file", None),
    ],
)
def test_a_name_is_suggested_only_when_it_is_near(word, expected):
    families = [f"{name}ForCausalLM" for name in ("Llama", "Olmo", "Bloom", "Falcon")]
    assert near(word, [*families, "q4_k_m", "q4_0", "q8_0", "iq4_nl", "prompts"]) == expected


def test_a_users_models_replace_the_shipped_ones(load):
    assert list(load("models: {mine: lab/mine}").models) == ["mine"]


@pytest.mark.parametrize("revision", ["1e50123", "0123456", "1.10", "no"])
def test_a_revision_stays_as_typed(load, revision):
    assert load(f"models: {{mine: {{source: a/b, revision: {revision}}}}}").models["mine"].revision == revision


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (CLEAN.replace("quants", "qaunts"), "Did you mean quants?"),
        (CLEAN.replace("prompts", "promts"), "Did you mean prompts?"),
        (CLEAN.replace("q4_k_m", "q4km"), "Did you mean q4_k_m?"),
        (CLEAN + "quants: [q2_k]\n", "line 7: quants is set twice"),
        (CLEAN + "Quants: [q2_k]\n", "line 7: Quants is set twice"),
        (CLEAN.replace("    source", "\tsource"), "line 3"),
        (CLEAN.encode("shift_jis"), "not UTF-8"),
        ("models: {lab/mine: lab/mine}", "cannot name a file"),
        ("models: {a: x/y, a-q4_0: x/z}", "collide"),
        (CLEAN.replace("q8_0", "usaul"), "Did you mean usual?"),
        (CLEAN + "variants: {q8_0: {start: q4_0}}", "q8_0 cannot name a variant"),
        (CLEAN + "sets: {a: [b], b: [a]}", "sets.a: List some types"),
        (CLEAN + "sets: {a: [q2_k]}\nvariants: {a: {start: q4_0}}", "a names more than one"),
        ("", "holds no settings"),
        ("models: {m<b>: x/y}", "'m<b>' cannot name a file"),
        ("models: {m: 'https://huggingface.co/a/b/tree/main/inner'}", "a folder inside a repository"),
        ("models: {m: 'https://huggingface.co/a/b/discussions/3'}", "not the address of a model"),
        ("models: {m: {source: a/b, calibration_tokens: 1000000000000}}", "less than or equal to 10000000"),
        (ALIAS_BOMB, "more than 100,000 values"),
    ],
)
def test_a_mistake_is_named(load, typed, message):
    with pytest.raises(UserError) as error:
        load(typed)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("models/gguf/calm2-7b-caht-q5_k_m.gguf", "Did you mean calm2-7b-chat?"),
        ("models/gguf/calm2-7b-chat-q5km.gguf", "Did you mean q5_k_m?"),
        ("models/reports/calm2/summary.txt", "Did you mean calm2-7b-chat?"),
    ],
)
def test_a_misspelt_target_gets_the_nearest_name(work, target, message):
    assert message in work.refuse(target)


def test_init_writes_a_config_that_loads_and_never_overwrites(work):
    work.make("init")
    assert configuring.load([work / "config.yaml"]) == configuring.load([config.SHIPPED])
    assert "already exists" in work.refuse("init")


def test_a_target_may_follow_the_config_file(work):
    (work / "my.yaml").write_text(CLEAN)
    assert "quantize" in work.stale("--configfile", "my.yaml", "models/gguf/mine-q6_k.gguf")
