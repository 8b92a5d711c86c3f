"""What we assume of llama.cpp. After moving the pin, each failure here names an assumption that no longer holds."""

import ctypes
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from functools import partial, wraps

import pytest
import torch

import families
import stages
import tiny_models
from ggufmake import files, llama, paths
from ggufmake.errors import UserError
from ggufmake.llama import (
    abilities,
    bench,
    calibrator,
    cmake,
    converter,
    converter_overrides,
    converter_settings,
    ggml_tables,
    gguf_metadata,
    gpu,
    headers,
    isolation,
    memory,
    pin,
    quantizer,
    tree,
)
from ggufmake.llama.build import GGML_LIBRARY, HEADERS, LEAN_FOLDER
from ggufmake.llama.runtime import transcript
from ggufmake.llama.tree import PINNED
from known_families import saved

BASE = "models/gguf/tiny.gguf"
ABORTING = (
    "import ctypes, os, sys; os.putenv('GGML_NO_BACKTRACE', '1'); ctypes.CDLL(sys.argv[1]).gguf_get_key(None, -1)"
)


def test_the_pins_tables_are_what_its_tree_says():
    assert abilities.read_types(PINNED) == pin.TYPES
    assert tree.identify(PINNED.folder, "", None).compiled_sha256 == pin.COMPILED_SHA256


def test_the_architectures_are_those_of_the_converter():
    def imported():
        converter.import_converter(PINNED)
        return list(importlib.import_module("conversion").TEXT_MODEL_MAP)

    assert abilities.architectures(PINNED) == stages.forked(imported)


def test_every_pre_tokenizer_is_seen_and_has_its_rule():
    source = abilities.LINE_COMMENT.sub("", PINNED.read("src/llama-vocab.cpp"))
    seen = {name for names, *_ in abilities.PRE_TOKENIZER.findall(source) for name in re.findall('"([^"]+)"', names)}
    assert seen == set(re.findall(r'tokenizer_pre == "([^"]+)"', source)) >= {*abilities.USUAL_PRE_TOKENIZERS}
    assert "ignore_merges = true" in source and "byte_encode = false" in source
    assert len(abilities.byte_level_pre_tokenizers(PINNED, False)) > 30


def test_the_lean_recipe_fits_the_pinned_tree(build):
    assert {build.bin(part).parent.name for part in ("library", "template", "quantize")} == {LEAN_FOLDER}
    assert build.folder.joinpath(LEAN_FOLDER, "build.ninja").read_text().count("-ffp-contract=off") > 1


def printed(*command):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def test_every_pattern_finds_something_in_what_it_reads(build, _converted, tmp_path):
    base, narrow = _converted / BASE, stages.build(families.save(tmp_path / "narrow")).gguf
    (tmp_path / "text").write_text(tiny_models.words())
    with transcript() as lines:
        memory.overhead(build, base, 256)
    dry_run = printed(build.quantizer(), "--dry-run", narrow, "q4_k_m")
    calibrating = [build.bin("imatrix") / "llama-imatrix", "-m", base, "-f", tmp_path / "text", "-o", tmp_path / "out"]
    texts = {
        abilities.LINE_COMMENT: PINNED.read("src/llama-vocab.cpp"),
        abilities.SPLITTING_RULE: PINNED.read("src/llama-vocab.cpp"),
        abilities.PRE_TOKENIZER: PINNED.read("src/llama-vocab.cpp"),
        abilities.FILE_TYPE: PINNED.read("tools/quantize/quantize.cpp"),
        abilities.MAIN_TENSOR_TYPE: PINNED.read("src/llama-quant.cpp"),
        abilities.IMATRIX_RULE: PINNED.read("src/llama-quant.cpp"),
        abilities.TENSOR_TYPE: PINNED.read("ggml/src/ggml.c"),
        abilities.HEAD_TENSOR: PINNED.read("src/models/gemma3.cpp"),
        abilities.ROPE_TENSOR: PINNED.read("src/models/llama.cpp"),
        abilities.LONG_ROPE_TENSOR: PINNED.read("src/models/llama.cpp"),
        abilities.WINDOW_PATTERN: PINNED.read("src/models/gemma2.cpp"),
        abilities.NEEDED_GATING: PINNED.read("src/models/deepseek32.cpp"),
        headers.SYSTEM_HEADER: PINNED.read("include/llama.h"),
        gpu.SWITCH: "-D"
        + re.search(r"GGML_CUDA:BOOL=\w+", (build.folder / LEAN_FOLDER / "CMakeCache.txt").read_text())[0],
        ggml_tables.SYMBOL: printed("nm", "-S", build.bin("library") / GGML_LIBRARY),
        isolation.ASSERTION: printed(sys.executable, "-c", ABORTING, build.bin("library") / GGML_LIBRARY),
        quantizer.ADDED_KEY: " ".join(gguf_metadata.read(_converted / "models/gguf/tiny-q4_k_m.gguf")),
        quantizer.TENSOR: dry_run,
        quantizer.FALLBACK: dry_run,
        quantizer.REASON: printed(build.quantizer(), "--dry-run", tmp_path / "text", "q4_k_m"),
        memory.CACHE: "".join(lines),
        memory.BUFFER: "".join(lines),
        calibrator.CHUNK_DONE: printed(*calibrating, "--chunks", 2, "-t", 1),
        bench.RUN_BEGUN: printed(
            build.bin("bench") / "llama-bench", "-m", base, "-p", 8, "-n", 0, "-t", 1, "--progress"
        ),
    }
    modules = (importlib.import_module(each.name) for each in pkgutil.iter_modules(llama.__path__, "ggufmake.llama."))
    patterns = {value for module in modules for value in vars(module).values() if isinstance(value, re.Pattern)}
    assert patterns - {cmake.NINJA_STEP, converter_settings.FLATTENED_TOWER} == texts.keys()
    assert [pattern for pattern, text in texts.items() if not pattern.search(text)] == []
    assert quantizer.BUFFER_OPTION in printed(build.quantizer(), "--help")


def watch_overrides(log):
    """Notes each override that the converter calls, and fails on one that replaces nothing."""
    base = converter.import_converter(PINNED)[0]
    source, stock = inspect.getsource(base.ModelBase), converter_overrides.specialised
    assert "def load_hparams_guess" in source and "def index_tensors" in source
    assert converter_overrides.UNMAPPED_TENSOR in source

    def note(line):
        with log.open("a") as file:
            print(line, file=file)

    def noting(name, method):
        @wraps(method)
        def call(*arguments, **options):
            note(f"called {name}")
            return method(*arguments, **options)

        return call

    def specialised(family, gguf, exchange):
        ours = stock(family, gguf, exchange)
        for name, method in list(vars(ours).items()):
            if inspect.isfunction(method) and not name.startswith("__"):
                assert callable(getattr(family, name))
                note(f"defined {name}")
                setattr(ours, name, noting(name, method))
        note("defined index_tensors")
        base.ModelBase.index_tensors = noting("index_tensors", base.ModelBase.index_tensors)
        return ours

    converter_overrides.specialised = specialised


def test_the_converter_has_and_calls_all_that_we_override(tmp_path):
    log = tmp_path / "log"
    for name, tokenizer in (
        ("bpe", families.byte_level),
        ("pieces", partial(families.pieces, files=["tokenizer.json"])),
    ):
        stages.build(families.save(tmp_path / name, tokenizer=tokenizer), sabotage=partial(watch_overrides, log))
    stages.build(saved(tmp_path, "qwen 3"), sabotage=partial(watch_overrides, log))
    lines = {tuple(line.split()) for line in log.read_text().splitlines()}
    defined, called = ({name for verb, name in lines if verb == wanted} for wanted in ("defined", "called"))
    assert defined == called and len(defined) >= 7


def test_the_converter_would_guess_a_config_through_the_method_that_we_disable(tmp_path):
    def guessed():
        base, calls = converter.import_converter(PINNED)[0], []
        base.ModelBase.load_hparams_guess = staticmethod(lambda folder: calls.append(folder) or {"guessed": True})
        base.ModelBase.load_hparams(tmp_path, is_mistral_format=False)
        return calls

    assert stages.forked(guessed) == [tmp_path]


def test_untouched_tensors_are_recognised_and_get_the_converters_own_bytes(tmp_path):
    source, log = families.save(tmp_path / "source", stored=torch.bfloat16), tmp_path / "log"

    def counting():
        stock = converter.Conversion.write

        def write(self, *arguments):
            log.write_text(" ".join(self._exchange.untouched))
            return stock(self, *arguments)

        converter.Conversion.write = write

    def recognising_none():
        converter_overrides._is_only_widened = lambda *_: False

    quick = files.sha256(stages.build(source, sabotage=counting).gguf)
    assert "blk.0.ffn_up.weight" in log.read_text() and "attn_q" not in log.read_text()
    assert files.sha256(stages.build(source, sabotage=recognising_none).gguf) == quick


def test_the_bindings_lay_out_each_structure_as_the_compiler_does(build):
    names = ("llama_model_params", "llama_context_params", "llama_batch", "ggml_type_traits", "gguf_init_params")
    claims = [f"sizeof(struct llama_model_kv_override) == {ctypes.sizeof(build.llama.llama_model_kv_override)}"]
    for name, record in ((name, getattr(build.llama, name)) for name in names):
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(record)}")
        claims += [
            f"offsetof(struct {name}, {field}) == {getattr(record, field).offset}" for field, _ in record._fields_
        ]
    claims += [
        f"{name} == {value}" for name, value in headers.declarations(PINNED, HEADERS["library"])["constants"].items()
    ]
    program = '#include "llama.h"\n#include "gguf.h"\n' + "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    folders = [f"-I{PINNED.folder / folder}" for folder in headers.FOLDERS]
    subprocess.run(["cc", "-fsyntax-only", *folders, "-xc", "-"], input=program, text=True, check=True)
    assert len(claims) > 400


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda api: api.llama_gone(), "declare no llama_gone"),
        (lambda api: api.llama_max_devices(1), "llama_max_devices takes other arguments"),
        (lambda api: api.llama_flash_attn_type_name("on"), "takes other arguments"),
        (lambda api: setattr(api.llama_model_default_params(), "gone", 1), "llama_model_params has no gone"),
    ],
)
def test_a_call_that_the_headers_do_not_allow_is_never_made(build, use, message):
    with pytest.raises(UserError, match=message):
        use(build.llama)


def test_each_rules_file_has_a_stage_of_its_name():
    rules = {path.stem for path in (paths.WORKFLOW / "rules").iterdir() if "shell:" in path.read_text()}
    assert rules == {path.stem for path in (paths.PACKAGE / "stages").glob("[a-z]*")}
