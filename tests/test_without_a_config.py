import pytest

import tiny_models
from ggufmake.commands import unconfigured
from ggufmake.commands.unconfigured import Request
from ggufmake.driver import configuring
from ggufmake.errors import UserError


def adapter_for(base, folder):
    tiny_models.edit_json(tiny_models.lora(folder) / "adapter_config.json", base_model_name_or_path=str(base))
    return folder


@pytest.fixture
def chosen(work, monkeypatch):
    """The name, the entry and the types that a command line comes to."""
    monkeypatch.chdir(work.path)

    def choose(source, *types, **options):
        found = unconfigured.choose(Request(str(source), types, **options), [])
        return found.name, configuring.load(found.config_files).models[found.name], found.quants

    return choose


def test_an_adapter_alone_is_merged_into_the_model_that_it_names(work, hub, tiny, tmp_path):
    hub.push("lab/tiny", tiny)
    hub.push("lab/tuned", adapter_for("lab/tiny", tmp_path / "tuned"))
    work.use(hub)
    assert "Fetching" not in work.make("quantize", "lab/tuned", "q8_0")
    record = work.json("models/gguf/tuned-q8_0.json")
    assert (record["source"]["source"], record["adapter"]["source"]) == ("lab/tiny", "lab/tuned")
    hub.requests.clear()
    assert work.ran("quantize", "lab/tuned", "q8_0") == set() and not hub.requests
    assert work.stale("quantize", "lab/tiny", "q8_0", "--adapter", "lab/tuned") == set()
    assert "was made with the adapter lab/tuned" in work.refuse("quantize", "lab/tiny", "--name", "tuned")


def test_an_adapters_folder_is_a_source_too(chosen, tiny, tmp_path):
    name, entry, _ = chosen(adapter := adapter_for(tiny, tmp_path / "tuned"))
    assert (name, entry.source, entry.adapter.source, entry.adapter.merge) == ("tuned", str(tiny), str(adapter), True)
    name, entry, _ = chosen(tiny, adapter=str(adapter), merge=False)
    assert (name, entry.adapter.merge) == ("tiny", False)
    for base in ("", "/a/trainers/folder"):
        with pytest.raises(UserError, match="add --adapter"):
            chosen(adapter_for(base, tmp_path / f"lost{len(base)}"))


def test_a_size_is_a_recipe_of_that_name(chosen, tiny):
    _, entry, quants = chosen(tiny, "usual", sizes=["4.5 GB"])
    assert quants == ["q4_k_m", "q5_k_m", "q8_0", "4.5gb"] and entry.recipes["4.5gb"].size == 4_500_000_000
    assert chosen(tiny, sizes=["900MB"])[2] == ["900mb"]
    with pytest.raises(UserError, match="--size"):
        chosen(tiny, sizes=["large"])


def test_other_commands_go_on_with_the_options_of_the_last_quantize(work, tiny, monkeypatch):
    monkeypatch.chdir(work.path)
    unconfigured.remember(unconfigured.choose(Request(str(tiny), imatrix=True, sizes=["2MB"]), []))
    served = unconfigured.model_named(str(tiny), [], ["2MB"])
    assert served.quants == ["2mb"] and served.settings.models["tiny"].imatrix is True
    assert not unconfigured.choose(Request(str(tiny)), []).settings.models["tiny"].imatrix


def test_an_option_never_contradicts_the_config(chosen, work, tiny):
    work.configure(models={"tiny": {"source": str(tiny), "recipes": {"best": "1MB"}}})
    assert {*chosen(tiny, "best", sizes=["2MB"])[1].recipes} == {"best", "2mb"}
    with pytest.raises(UserError, match="another `imatrix`"):
        chosen(tiny, imatrix=True)


def test_the_options_reach_the_workflow(built, tiny):
    (built / "config.yaml").unlink()
    planned = built.stale("quantize", "--imatrix", tiny, "q4_k_m", "--size", "1.2MB", "--report")
    assert {"imatrix", "quantize", "tune", "report"} <= planned and "convert" not in planned
    assert "mine.gguf is not a file" in built.refuse("quantize", tiny, "--imatrix", "mine.gguf")
