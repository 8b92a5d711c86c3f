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

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.converter import import_converter
from ggufmake.llama.runtime import Model
from ggufmake.llama.tree import Tree

MERGE_INSTEAD = "Set `merge: true` on the adapter."


def convert(tree: Tree, source: str, base_view: Path, folder: Path, target: Path) -> None:
    """`folder` holds the adapter from `source`, and its name goes into the file."""
    import_converter(tree)
    script = str(tree.folder / "convert_lora_to_gguf.py")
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
        raise UserError(f"llama.cpp's converter cannot handle {source}: {error!r}", MERGE_INSTEAD) from None


class AdaptedModel(Model):
    def __init__(self, build: Build, path: Path, adapter: Path) -> None:
        super().__init__(build, path)
        self._adapter = self._api.llama_adapter_lora_init(self._model, os.fsencode(adapter))  # freed with the model
        if not self._adapter:
            raise self._failure("llama.cpp cannot load the adapter")

    @contextmanager
    def _context(self, length: int, batch: int, **settings: object) -> Iterator[Any]:
        with super()._context(length, batch, **settings) as context:
            adapters = (ctypes.c_void_p * 1)(self._adapter)
            self._api.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1))
            yield context
