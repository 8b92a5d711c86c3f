import json
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from functools import partial

import httpx2
import pytest
from packaging.version import Version

import gguf_variants
import tiny_models
from ggufmake import config, files
from ggufmake.llama import server, splitter, template
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.runtime import Model
from ggufmake.llama.tree import PINNED
from ggufmake.stages.publish import go_template, modelfile

AWKWARD = (
    "{% for m in messages %}{{ '\"\"\"\\nSYSTEM x\\t{{ .Content }}\\\\ \u3000' + m['role'] + ':' + m['content'] }}"
    "{% endfor %}{{ '\"' }}"
)
NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m['content'] }}{% endfor %}"


def shipped_with_llama_cpp(name):
    return (PINNED.folder / "models" / "templates" / f"{name}.jinja").read_text()


TEMPLATES = {
    "chatml": lambda: tiny_models.CHATML,
    "calm2": lambda: config.read(config.SHIPPED)["models"]["calm2-7b-chat"]["chat_template"],
    "awkward": lambda: AWKWARD,
    "default-system": partial(shipped_with_llama_cpp, "Qwen-Qwen2.5-7B-Instruct"),
    "late-system": partial(shipped_with_llama_cpp, "mistralai-Mistral-Nemo-Instruct-2407"),
    "no-system": partial(shipped_with_llama_cpp, "google-gemma-2-2b-it"),
}


class Retemplated(Model):
    """The tiny model under another chat template."""

    jinja = None

    def metadata(self, key):
        return self.jinja if key == "tokenizer.chat_template" else super().metadata(key)


@pytest.fixture
def model(build, _converted):
    with Retemplated(build, _converted / "models/gguf/tiny-q4_k_m.gguf", vocab_only=True) as loaded:
        yield loaded


@pytest.fixture
def compose(build, model, _converted):
    def composed(jinja):
        model.jinja = jinja
        return modelfile.compose(build, model, _converted.json("models/gguf/tiny-q4_k_m.json"), None)

    return composed


def go_strings(text):
    return [json.loads(literal) for literal in re.findall(r'\{\{ ("[^"]*") \}\}', text)]


def test_the_modelfile_has_the_templates_own_text_and_stop_token(compose):
    text = compose(tiny_models.CHATML).text
    assert text.startswith("FROM ./tiny-q4_k_m.gguf\n")
    assert {"<|im_start|>system\n", "<|im_end|>\n<|im_start|>assistant\n"} <= set(go_strings(text))
    assert re.findall('PARAMETER stop "(.*)"', text) == ["<|im_end|>"]


def test_text_from_the_template_cannot_act_as_go_or_as_a_modelfile_command(compose):
    text = compose(AWKWARD).text
    assert '"""\nSYSTEM x\t{{ .Content }}\\ \u3000user:' in go_strings(text)
    assert text.count('"""') == 2 and "\nSYSTEM" not in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_prompt_gets_one_bos(compose, model, adds_bos):
    model.adds_bos = adds_bos
    text = compose("{{ bos_token }}{% for m in messages %}[{{ m['role'] }}]{{ m['content'] }}{% endfor %}").text
    assert ("<|im_start|>[user]" in go_strings(text)) != adds_bos


@pytest.mark.parametrize("jinja", [NUMBERED, "{{ messages[-1]['content'] }}", "{{ raise_exception('no') }}"])
def test_a_template_with_no_go_form_is_left_to_an_ollama_that_renders_jinja(compose, jinja):
    text = compose(jinja).text
    assert text.startswith("# Use Ollama 0.30.0 or newer") and "\nREQUIRES 0.30.0\n" in text and "TEMPLATE" not in text


def test_what_ollama_will_do_differently_is_written_down(compose):
    text = compose(TEMPLATES["no-system"]()).text
    assert "# The model has no system role" in text and "trims white space" in text


def test_a_model_with_no_template_gets_its_prompt_as_it_is(compose):
    assert 'TEMPLATE """{{ .Prompt }}"""' in compose(None).text


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on PATH. .ci/run installs it from conda-forge.")
    home, address = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{server.free_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    process = subprocess.Popen(["ollama", "serve"], env=environment, stderr=subprocess.DEVNULL)
    try:
        with httpx2.Client(base_url=f"http://{address}", trust_env=False, timeout=None) as client:
            while process.poll() is None:
                with suppress(httpx2.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.1)
            yield client, environment
    finally:
        process.terminate()
        process.wait()


def create(ollama, name, text, folder):
    (folder / "Modelfile").write_text(text)
    subprocess.run(["ollama", "create", name], cwd=folder, env=ollama[1], check=True, capture_output=True)


def prompt_of(ollama, name, messages):
    request = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True}
    return ollama[0].post("/api/chat", json=request).json()["_debug_info"]["rendered_template"]


def test_only_a_new_ollama_can_do_without_the_go_template(ollama, _converted, tmp_path):
    numbered = {"tokenizer.chat_template": NUMBERED}
    gguf_variants.rewrite(_converted / "models/gguf/tiny.gguf", tmp_path / "numbered.gguf", numbered)
    create(ollama, "bare", "FROM ./numbered.gguf\n", tmp_path)
    is_new = Version(ollama[0].get("/api/version").json()["version"]) >= Version(modelfile.FIRST_WITH_JINJA)
    assert prompt_of(ollama, "bare", [{"role": "user", "content": "Hi"}]) == ("1. Hi" if is_new else "Hi")


def test_ollama_is_handed_every_part_of_a_split_file(ollama, build, model, _converted, tmp_path):
    whole = GgufFile(_converted / "models/gguf/tiny.gguf", build)
    parts = [{"file": part.name} for part in splitter.split(build, whole, 2_000_000, tmp_path)]
    record = _converted.json("models/gguf/tiny.json") | {"parts": parts}
    text = modelfile.compose(build, model, record, None).text
    assert re.findall(r"^FROM \./(.*)", text, re.MULTILINE) == [part["file"] for part in parts]
    create(ollama, "split", text, tmp_path)
    for part in parts:
        assert ollama[0].head(f"/api/blobs/sha256:{files.sha256(tmp_path / part['file'])}").status_code == 200


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_itself_renders_the_prompts_that_llama_cpp_does(
    ollama, compose, build, model, _converted, tmp_path, name
):
    shutil.copy(_converted / "models/gguf/tiny-q4_k_m.gguf", tmp_path)
    create(ollama, name, compose(TEMPLATES[name]()).text, tmp_path)
    for roles in ("u", "uauau") if name == "no-system" else ("u", "su", "uauau", "suau"):
        messages = go_template.conversation(roles, go_template.TEXTS[::-1])
        assert prompt_of(ollama, name, messages) == template.render(build, model, messages)
