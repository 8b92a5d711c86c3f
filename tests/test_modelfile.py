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

import tiny_models
from ggufmake import config
from ggufmake.llama import server, template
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
def test_a_template_that_ollama_would_get_wrong_gives_a_reason_and_no_modelfile(compose, jinja):
    result = compose(jinja)
    assert result.text is None and "no form for Ollama" in result.notes[0]


def test_what_ollama_will_do_differently_is_written_down(compose):
    text = compose(TEMPLATES["no-system"]()).text
    assert "# The model has no system role" in text and "trims white space" in text


def test_a_model_with_no_template_gets_its_prompt_as_it_is(compose):
    assert 'TEMPLATE """{{ .Prompt }}"""' in compose(None).text


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not installed")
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


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_itself_renders_the_prompts_that_llama_cpp_does(
    ollama, compose, build, model, _converted, tmp_path, name
):
    client, environment = ollama
    (tmp_path / "Modelfile").write_text(compose(TEMPLATES[name]()).text)
    shutil.copy(_converted / "models/gguf/tiny-q4_k_m.gguf", tmp_path)
    subprocess.run(["ollama", "create", name], cwd=tmp_path, env=environment, check=True, capture_output=True)
    for roles in ("u", "uauau") if name == "no-system" else ("u", "su", "uauau", "suau"):
        messages = go_template.conversation(roles, go_template.TEXTS[::-1])
        request = {"model": name, "messages": messages, "stream": False, "_debug_render_only": True}
        rendered = client.post("/api/chat", json=request).json()["_debug_info"]["rendered_template"]
        assert rendered == template.render(build, model, messages)
