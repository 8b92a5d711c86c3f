"""Writes a GGUF adapter with llama.cpp's convert_lora_to_gguf.py, and runs a model with one."""

import ctypes
import logging
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ggufmake import files
from ggufmake.errors import UserError
from ggufmake.llama import fetch
from ggufmake.llama.build import Build
from ggufmake.llama.converter import import_converter
from ggufmake.llama.runtime import Model
from ggufmake.source.lora import Lora, Tensors
from ggufmake.source.weights import EMBEDDING

MERGE_INSTEAD = "Set `merge: true` on the adapter."


def _write_plain(lora: Lora, folder: Path) -> None:
    """The same adapter as the converter can take it: llama.cpp knows one scale, alpha / rank, for every tensor."""
    alpha = lora.alpha or 1.0
    tensors: Tensors = {}
    for name, update in lora.updates.items():
        a, b = update.a.float(), update.b.float() * (update.scale / (alpha / len(update.a)))
        if update.transposed and not EMBEDDING.search(name):  # the converter transposes them, as it did the base's
            a, b = b.T, a.T
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.lora_A.weight": a.contiguous(), f"{module}.lora_B.weight": b.contiguous()}
    files.write_json(folder / "adapter_config.json", {"lora_alpha": alpha})
    save_file(tensors, folder / "adapter_model.safetensors")


def convert(lora: Lora, base_view: Path, folder: Path, target: Path) -> None:
    """`folder` is scratch space, and its name becomes the adapter's."""
    import_converter()
    _write_plain(lora, folder)
    script = str(fetch.tree() / "convert_lora_to_gguf.py")
    sys.argv = [
        script,
        "--no-lazy",
        "--outtype",
        "f32",
        "--base",
        str(base_view),
        "--outfile",
        str(target),
        str(folder),
    ]
    try:
        runpy.run_path(script, run_name="__main__")
    except OSError:
        raise
    except (Exception, SystemExit) as error:
        logging.exception("the converter failed")
        raise UserError(f"llama.cpp's converter cannot handle {lora.source}: {error!r}", MERGE_INSTEAD) from None


class AdaptedModel(Model):
    def __init__(self, build: Build, path: Path, adapter: Path) -> None:
        super().__init__(build, path)
        self._adapter = self._api.llama_adapter_lora_init(self._model, os.fsencode(adapter))  # freed with the model
        if not self._adapter:
            raise self._failure("llama.cpp cannot load the adapter")

    @contextmanager
    def _context(self, length: int, batch: int, **settings: object) -> Iterator[Any]:
        with super()._context(length, batch, **settings) as context:
            adapters = (self._api.llama_adapter_lora_p_ctypes * 1)(self._adapter)
            self._api.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1))
            yield context
