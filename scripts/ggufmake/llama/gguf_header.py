"""Gives the metadata of a file of ours another table of tensors.

ggml does it, since a set of types needs it twice for each, and `gguf_metadata` is many times slower on a vocabulary.
"""

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import TensorEntry


class Metadata:
    """The keys and values of a file that is known to be a GGUF."""

    def __init__(self, path: Path, build: Build) -> None:
        self._api, self._ggml = build.ggml(), Ggml(build)
        self._context = self._api.gguf_init_from_file(os.fsencode(path), self._api.gguf_init_params(no_alloc=True))
        if not self._context:
            raise ValueError(f"ggml cannot read {path}")

    def __enter__(self) -> Metadata:
        return self

    def __exit__(self, *_: object) -> None:
        self._api.gguf_free(self._context)

    def keys(self) -> set[str]:
        numbers = range(self._api.gguf_get_n_kv(self._context))
        return {self._api.gguf_get_key(self._context, number).decode(errors="replace") for number in numbers}

    def header(self, tensors: Iterable[TensorEntry]) -> bytes:
        """The header of a file with this metadata, and with tensors of these names, types and shapes, in order."""
        api, tensors = self._api, list(tensors)
        room = api.ggml_init(api.ggml_init_params(mem_size=len(tensors) * api.ggml_tensor_overhead(), no_alloc=True))
        context = api.gguf_init_empty()
        try:
            api.gguf_set_kv(context, self._context)
            for entry in tensors:
                shape = (ctypes.c_int64 * len(entry.shape))(*entry.shape)
                tensor = api.ggml_new_tensor(room, self._ggml.type_id(entry.type), len(shape), shape)
                api.gguf_add_tensor(context, api.ggml_set_name(tensor, entry.name.encode()))
            header = ctypes.create_string_buffer(api.gguf_get_meta_size(context))
            api.gguf_get_meta_data(context, header)
            return header.raw
        finally:
            api.gguf_free(context)
            api.ggml_free(room)
