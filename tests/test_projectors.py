"""A model that sees or hears gets a projector, which is proved and carried along with its files."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image

import shrunken
import stages
import tiny_models
from families import editing, editing_weights
from ggufmake import files
from ggufmake.llama.converter import Conversion
from ggufmake.stages.projector import samples
from serving import serving
from stand_in_hub import StandInHub
from workfolder import WorkFolder

SEEING, HEARING = "Idefics3ForConditionalGeneration", "Qwen2AudioForConditionalGeneration"
FILE, PROJECTOR = "models/gguf/eye-q8_0.gguf", "models/gguf/mmproj-eye.gguf"


@pytest.fixture(scope="module")
def _eye(tmp_path_factory):
    shrunken.save(folder := tmp_path_factory.mktemp("eye") / "eye", SEEING)
    (folder / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    return folder


@pytest.fixture
def eye(_eye, tmp_path):
    return shutil.copytree(_eye, tmp_path / "eye")


@pytest.fixture(scope="module")
def _seeing(_eye, tmp_path_factory):
    """From the Hub, so that nothing shows at the start that it has a projector."""
    work = WorkFolder(tmp_path_factory.mktemp("seeing") / "work")
    with StandInHub() as hub:
        hub.push("lab/eye", _eye)
        work.use(hub)
        work.configure(models={"eye": "lab/eye"}, quants=["q8_0"])
        work.make(FILE)
        assert (work / PROJECTOR).exists()
        work.output, work.hub = work.make(), hub
        yield work


@pytest.fixture
def seeing(_seeing, tmp_path):
    work = _seeing.copy(tmp_path / "work")
    work.use(_seeing.hub)
    return work


def test_any_file_brings_the_projector_and_the_smoke_test_shows_a_picture(_seeing):
    assert _seeing.output.splitlines()[-2:] == [FILE, PROJECTOR]
    assert "passed: tensors, vision" in _seeing.output and "[a yellow sun over green grass]" in _seeing.output
    vision = _seeing.json("models/gguf/mmproj-eye.json")["checks"]["vision"]
    assert vision["samples"] == 3 and vision["difference"] < 0.005
    assert _seeing.states()[PROJECTOR] == "fresh"


def test_a_prompts_picture_counts_by_its_content(seeing):
    Image.fromarray(samples.picture(90, 60)).save(picture := seeing / "絵 1.png")
    seeing.configure(models={"eye": {"source": "lab/eye", "prompts": [{"chat": "What?", "image": picture.name}]}})
    assert "[絵 1.png] What?" in seeing.make()
    picture.write_text("no picture")
    assert "cannot read 絵 1.png" in seeing.refuse()


def test_it_is_quantized_published_and_rebuilt(seeing, tmp_path):
    seeing.make(small := "models/gguf/mmproj-eye-q8_0.gguf", "models/publish/eye/SHA256SUMS")
    assert (seeing / small).stat().st_size < (seeing / PROJECTOR).stat().st_size / 2
    assert 0 < seeing.json(small.replace(".gguf", ".json"))["checks"]["quantized"]["difference"] < 0.1
    shipped = seeing / "models/publish/eye"
    assert "FROM ./mmproj-eye.gguf" in (shipped / "Modelfile").read_text()
    assert "--mmproj mmproj-eye.gguf" in (card := (shipped / "README.md").read_text()) and "image-text-to-text" in card
    elsewhere = WorkFolder(tmp_path / "elsewhere")
    elsewhere.env = seeing.env
    elsewhere.make("rebuild", shipped / "mmproj-eye.gguf")
    assert files.sha256(elsewhere / PROJECTOR) == files.sha256(seeing / PROJECTOR)


def test_serve_takes_a_picture_from_the_openai_client(_seeing):
    Image.fromarray(samples.landscape()).save(png := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    text, picture = {"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}
    with serving(_seeing, FILE) as (client, _):

        def tokens(*content):
            request = {"model": "any", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
            return client.chat.completions.create(**request, extra_body={"grammar": 'root ::= "a"'}).usage.prompt_tokens

        assert tokens(picture, text) > tokens(text) + 16


def test_text_only_drops_the_projector_and_the_card_says_so(seeing):
    dates = seeing.dates(FILE)
    seeing.configure(models={"eye": {"source": "lab/eye", "text_only": True}})
    seeing.make("models/publish/eye/SHA256SUMS")
    card = (seeing / "models/publish/eye/README.md").read_text()
    assert "takes only text" in card and "pipeline_tag: text-generation" in card and "mmproj" not in card
    assert seeing.dates(FILE) == dates


def test_a_text_model_says_why_it_has_no_projector(built):
    assert "projector" not in built.make("-n", "--forceall")
    assert "takes only text" in built.refuse("models/gguf/mmproj-tiny.gguf")


def test_a_fine_tune_without_its_processor_or_its_tower_is_refused(eye):
    with editing_weights(eye) as weights:
        for name in [name for name in weights if "vision_model" in name]:
            del weights[name]
    assert "text_only" in (message := stages.refusal(eye)) and "vision_model" in message
    (eye / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in (message := stages.refusal(eye)) and "text_only" in message


def test_a_family_without_a_projector_is_refused(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "source")
    tiny_models.edit_json(source / "config.json", vision_config={"hidden_size": 8})
    assert "has no projector for LlamaForCausalLM" in stages.refusal(source)


def with_a_changed_projector(change):
    def sabotage():
        stock = Conversion.write

        def write(self, *arguments):
            if self._of_projector:
                change(self)
            return stock(self, *arguments)

        Conversion.write = write

    return sabotage


def with_transposed_patches(conversion):
    patches = conversion._model.gguf_writer.tensors[0]["v.patch_embd.weight"]
    patches.tensor = conversion._values("v.patch_embd.weight", patches).mT.contiguous().numpy()


FAULTS = {
    "mean": lambda conversion: conversion.set("clip.vision.image_mean", [0.481, 0.458, 0.408]),
    "activation": lambda conversion: conversion.set("clip.use_gelu", False),
    "patch order": with_transposed_patches,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_projector_is_caught(fault, eye):
    assert "not those of transformers" in stages.refusal(eye, sabotage=with_a_changed_projector(FAULTS[fault]))


def test_an_audio_projector_is_proved_and_tried_and_a_wrong_one_is_caught(tmp_path):
    shrunken.save(source := tmp_path / "source", HEARING)
    built = stages.build(source)
    assert json.loads(built.projector.with_suffix(".json").read_text())["checks"]["audio"]["samples"] == 2
    assert built.smoke()["replies"][-1]["prompt"].startswith("[a rising tone]")
    with editing(source / "config.json") as config:
        config["audio_config"]["activation_function"] = "relu"
    shutil.rmtree(built.folder)
    assert "not those of transformers" in stages.refusal(source)
