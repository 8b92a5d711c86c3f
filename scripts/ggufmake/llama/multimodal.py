"""Runs a model together with its projector, through llama.cpp's mtmd library."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufmake.console import Progress
from ggufmake.errors import UserError
from ggufmake.llama import runtime
from ggufmake.llama.build import Build
from ggufmake.llama.runtime import Model, Reply

# A picture's RGB bytes by row and column, a sound's float32 samples, or a file that holds either.
Medium = NDArray[Any] | Path
BATCH = 512


class MultimodalModel(Model):
    """Unless it is `for_generation`, it loads only the model's vocabulary, and embeds as exactly as it can."""

    def __init__(self, build: Build, path: Path, projector: Path, for_generation: bool = False) -> None:
        super().__init__(build, path, vocab_only=not for_generation, for_generation=for_generation)
        self._mtmd = mtmd = build.mtmd
        mtmd.mtmd_helper_log_set(ctypes.cast(runtime.start(build.llama), mtmd.ggml_log_callback), None)
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.n_threads, settings.warmup = for_generation, build.threads, False
        if not for_generation:
            settings.flash_attn_type = mtmd.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._projector = mtmd.mtmd_init_from_file(os.fsencode(projector), self._model, settings)
        if not self._projector:
            super().__exit__()
            raise self._failure(f"llama.cpp cannot load the projector {projector.name}")
        takes = {"vision": mtmd.mtmd_support_vision, "audio": mtmd.mtmd_support_audio}
        self.senses = [sense for sense, is_taken in takes.items() if is_taken(self._projector)]
        self.marker: str = mtmd.mtmd_default_marker().decode()
        self.sample_rate: int = mtmd.mtmd_get_audio_sample_rate(self._projector)

    def __exit__(self, *_: object) -> None:
        self._mtmd.mtmd_free(self._projector)
        super().__exit__()

    def _bitmap(self, medium: Medium) -> Any:
        mtmd = self._mtmd
        if isinstance(medium, Path):
            options = mtmd.mtmd_helper_init_opt_default()
            found = mtmd.mtmd_helper_bitmap_init_from_file(self._projector, os.fsencode(medium), False, options).bitmap
            if not found:
                remedy = f"Its projector is for {' and '.join(self.senses)}. Use a PNG, JPEG, WAV or MP3 file."
                raise UserError(f"llama.cpp cannot read {medium}.", remedy)
            return found
        values = np.ctypeslib.as_ctypes(medium.ravel())
        if medium.ndim == 1:
            return mtmd.mtmd_bitmap_init_from_audio(len(medium), values)
        return mtmd.mtmd_bitmap_init(medium.shape[1], medium.shape[0], values)

    @contextmanager
    def _chunks(self, text: str, media: Sequence[Medium]) -> Iterator[Any]:
        """The text has one marker for each medium."""
        mtmd, data = self._mtmd, text.encode()
        with ExitStack() as cleanup:
            bitmaps = (ctypes.c_void_p * len(media))()
            for place, medium in enumerate(media):
                bitmaps[place] = self._bitmap(medium)
                cleanup.callback(mtmd.mtmd_bitmap_free, bitmaps[place])
            cleanup.callback(mtmd.mtmd_input_chunks_free, chunks := mtmd.mtmd_input_chunks_init())
            given = mtmd.mtmd_input_text(text=data, text_len=len(data), add_special=True, parse_special=True)
            if mtmd.mtmd_tokenize(self._projector, chunks, ctypes.byref(given), bitmaps, len(media)):
                raise self._failure("llama.cpp cannot prepare the picture or sound")
            yield chunks

    def _tiles(self, chunks: Any) -> list[Any]:
        mtmd = self._mtmd
        every = (mtmd.mtmd_input_chunks_get(chunks, place) for place in range(mtmd.mtmd_input_chunks_size(chunks)))
        return [chunk for chunk in every if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT]

    def count_tiles(self, medium: Medium) -> int:
        """Some families cut a picture into tiles, or a sound into stretches, and embed each alone."""
        with self._chunks(self.marker, [medium]) as chunks:
            return len(self._tiles(chunks))

    def embed(self, medium: Medium, width: int, chosen: Sequence[int]) -> NDArray[np.float32]:
        """A row for each token that the chosen tiles become. The caller answers for the `width`."""
        mtmd, rows = self._mtmd, []
        with self._chunks(self.marker, [medium]) as chunks:
            for tile in (self._tiles(chunks)[place] for place in chosen):
                if mtmd.mtmd_encode_chunk(self._projector, tile):
                    raise self._failure("llama.cpp cannot run the projector")
                shape = (mtmd.mtmd_input_chunk_get_n_tokens(tile), width)
                rows.append(np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._projector), shape).copy())
        return np.concatenate(rows)

    def generate_about(
        self, text: str, media: Sequence[Medium], limit: int, temperature: float, seed: int, progress: Progress
    ) -> Reply:
        mtmd, position = self._mtmd, ctypes.c_int32()
        with self._chunks(text, media) as chunks:
            # Some families read a whole picture in one batch.
            batch = max(BATCH, *map(mtmd.mtmd_input_chunk_get_n_tokens, self._tiles(chunks)))
            with self._context(mtmd.mtmd_helper_get_n_tokens(chunks) + limit, batch, n_ubatch=batch) as context:
                end = ctypes.byref(position)
                if mtmd.mtmd_helper_eval_chunks(self._projector, context, chunks, 0, 0, batch, True, end):
                    raise self._failure("llama.cpp cannot run the model on the picture or sound")
                return self._go_on(context, limit, temperature, seed, progress)
