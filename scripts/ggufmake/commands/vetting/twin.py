"""A file's twin: its own metadata, over the source's exact weights wherever the file has only rounded them.

The twin must pass the same checks as an unquantized file, so no fault can hide behind rounding. Its header has room
to spare, so that other metadata can be tried without writing the weights again.
"""

from dataclasses import replace
from pathlib import Path

import torch

from ggufmake import console
from ggufmake.commands.vetting import rounding, settings
from ggufmake.commands.vetting.settings import ROPE_TENSORS, Settings, Vector
from ggufmake.llama import whole_gguf
from ggufmake.llama.build import Build
from ggufmake.llama.converter import TORCH_TYPES, Conversion
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import EMBEDDING, OUTPUT, TensorEntry
from ggufmake.llama.whole_gguf import ALIGNMENT, WholeGguf

TYPE_NAMES = {dtype: name.lower() for name, dtype in TORCH_TYPES.items()}
BYTES_PER_ENTRY = 128


class Twin:
    """`faults` says what is wrong with each tensor that is no rounding of the source's. The twin keeps those."""

    def __init__(self, gguf: WholeGguf, conversion: Conversion, metadata_size: int, build: Build, path: Path) -> None:
        self.path, self._gguf, self._ggml, self._threads = path, gguf, Ggml(build), build.threads
        self.faults: dict[str, str] = {}
        self.wanted_ropes: Settings = {}
        self._entries: dict[str, TensorEntry] = {}
        room = metadata_size + BYTES_PER_ENTRY * (len(gguf.tensors) + len(ROPE_TENSORS) + 1)
        self._header_size = room + -room % ALIGNMENT
        has_own_head, progress = conversion.has_tensor(OUTPUT), console.Progress("Comparing the tensors", gguf.size)
        with path.open("wb") as self._file:
            self._file.seek(self._header_size)
            for name, exact in conversion.take_tensors():
                if name in ROPE_TENSORS:
                    self.wanted_ropes[name] = Vector(exact.float().numpy().tobytes())
                    continue
                # Some converters write a tied head a second time.
                for each in (name, OUTPUT) if name == EMBEDDING and not has_own_head else (name,):
                    if each in gguf.tensors:
                        self._compare(gguf.tensors[each], exact)
                        progress.add(gguf.tensors[each].size)
            ropes = settings.vectors(settings.of_file(gguf))
            for name, tensor in gguf.tensors.items():
                if name not in self._entries and name not in ropes:
                    self._keep(tensor)
            self._weights_end = self._file.tell()

    def _compare(self, tensor: TensorEntry, exact: torch.Tensor) -> None:
        rows = exact.reshape(-1, exact.shape[-1] if exact.ndim else 1)
        if tensor.name in (EMBEDDING, OUTPUT):  # spare rows may be left out
            rows = rows[: tensor.rows]
        fault: str | None
        if rows.numel() != tensor.weights:
            fault = f"has the shape {list(tensor.shape)}, and the source's has {list(reversed(exact.shape))}"
        else:
            rows = rows.reshape(tensor.rows, -1)
            fault = rounding.fault(tensor, self._gguf.data(tensor.name), rows, self._ggml, self._threads)
            if fault and tensor.name == OUTPUT:  # a recipe takes off the mean row, which changes no probability
                rows = rows.to(torch.float32, copy=True)
                rows -= rows.mean(dim=0)
                if not rounding.fault(tensor, self._gguf.data(OUTPUT), rows, self._ggml, self._threads):
                    fault = None
        if fault:
            self.faults[tensor.name] = fault
            self._keep(tensor)
        else:
            self._entries[tensor.name] = replace(tensor, type=TYPE_NAMES[rows.dtype], size=rows.nbytes)
            whole_gguf.append(self._file, rows.contiguous().view(torch.uint8).numpy())
        self._gguf.release(tensor.name)

    def _keep(self, tensor: TensorEntry) -> None:
        self._entries[tensor.name] = tensor
        whole_gguf.append(self._file, self._gguf.data(tensor.name))

    def wear(self, tried: Settings) -> Path:
        ropes = settings.vectors(tried)
        entries = [*self._entries.values(), *(whole_gguf.vector_entry(*each) for each in ropes.items())]
        with self.path.open("r+b") as file:
            file.write(whole_gguf.header(self._ggml, settings.fields(tried), entries, self._header_size))
            file.seek(self._weights_end)
            for data in ropes.values():
                whole_gguf.append(file, data)
        return self.path
