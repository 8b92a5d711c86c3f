"""Runs a GGUF in this process, on the library that cmake built."""

import codecs
import ctypes
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ggufmake.console import Progress
from ggufmake.errors import UserError
from ggufmake.llama import pin
from ggufmake.llama.bindings import Bindings
from ggufmake.llama.build import Build

_complaints: list[str] = []
_transcripts: list[list[str]] = []


@contextmanager
def transcript() -> Iterator[list[str]]:
    """Collects all that llama.cpp logs meanwhile."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


@cache
def start(api: Bindings) -> Any:
    """Returns the log callback, which the cache keeps alive."""

    def log(level: int, text: bytes, _: object) -> None:
        for lines in _transcripts:
            lines.append(text.decode(errors="replace"))
        if level == api.GGML_LOG_LEVEL_ERROR:
            _complaints.append(text.decode(errors="replace").strip())
            print(_complaints[-1], file=sys.stderr)

    api.llama_log_set(callback := api.ggml_log_callback(log), None)
    api.llama_backend_init()
    return callback


def _llama_cpp_python(build: Build) -> Any:
    """It comes from the pinned source package, and fits no other tree's library."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(build.bin("library"))
    sys.path.insert(0, str(pin.package()))
    try:
        import llama_cpp
    finally:
        sys.path.pop(0)
    return llama_cpp


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    tokens_per_second: float
    stopped: bool


class Model:
    """A loaded file. It is mapped, not copied, unless `for_generation` lets llama.cpp repack it for speed.

    A `simulated` one reads no weights and allocates nothing: llama.cpp only logs what it would need.
    With `as_users_would`, the pinned tree is called through llama-cpp-python.
    """

    def __init__(
        self,
        build: Build,
        path: Path,
        *,
        vocab_only: bool = False,
        for_generation: bool = False,
        simulated: bool = False,
        as_users_would: bool = False,
        overrides: Mapping[str, str | bool | int] | None = None,
    ) -> None:
        self._api = api = _llama_cpp_python(build) if as_users_would and build.tree.is_pinned else build.llama
        build.llama.llama_log_set(start(build.llama), None)  # to import llama-cpp-python sets a callback of its own
        self._threads, self._offload = build.threads, for_generation
        options = api.llama_model_default_params()
        options.vocab_only, options.use_extra_bufts = vocab_only, for_generation
        options.n_gpu_layers = options.n_gpu_layers if for_generation else 0
        if simulated:
            options.no_alloc, options.load_mode = True, api.LLAMA_LOAD_MODE_NONE
        table = (api.llama_model_kv_override * (len(overrides or {}) + 1))()
        for entry, (key, value) in zip(table, (overrides or {}).items(), strict=False):
            entry.key = key.encode()
            if isinstance(value, bool):
                entry.tag, entry.value.val_bool = api.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
            elif isinstance(value, int):
                entry.tag, entry.value.val_i64 = api.LLAMA_KV_OVERRIDE_TYPE_INT, value
            else:
                entry.tag, entry.value.val_str = api.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        options.kv_overrides = table
        _complaints.clear()
        self._model = api.llama_model_load_from_file(os.fsencode(path), options)
        if not self._model:
            raise self._failure(f"llama.cpp cannot load {path.name}")
        self._vocab = api.llama_model_get_vocab(self._model)
        self.vocab_size: int = api.llama_vocab_n_tokens(self._vocab)
        self.bos: int = api.llama_vocab_bos(self._vocab)
        self.eos: int = api.llama_vocab_eos(self._vocab)
        self.adds_bos: bool = api.llama_vocab_get_add_bos(self._vocab)
        # Only an encoder-decoder model has the token with which every reply starts.
        first = self.metadata(f"{self.architecture}.decoder_start_token_id")
        self.decoder_start = None if first is None else int(first)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._api.llama_model_free(self._model)

    @staticmethod
    def _failure(what: str) -> UserError:
        reason = _complaints[0] if _complaints else "it gave no reason"
        return UserError(f"{what}: {reason}", "Check that the source's config.json describes its weights.")

    def metadata(self, key: str) -> str | None:
        length = self._api.llama_model_meta_val_str(self._model, key.encode(), None, 0)
        if length < 0:
            return None
        buffer = ctypes.create_string_buffer(length + 1)
        self._api.llama_model_meta_val_str(self._model, key.encode(), buffer, length + 1)
        return buffer.value.decode()

    @property
    def architecture(self) -> str:
        return self.metadata("general.architecture") or ""

    @property
    def embeds(self) -> bool:
        """Whether the model turns text into vectors, rather than into more text."""
        pooled = self.metadata(f"{self.architecture}.pooling_type") not in (None, "0")
        return pooled or self.metadata(f"{self.architecture}.attention.causal") == "false"

    @property
    def context_length(self) -> int:
        return int(self._api.llama_model_n_ctx_train(self._model))

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        data = text.encode()
        buffer = (self._api.llama_token * (2 * len(data) + 16))()
        count = self._api.llama_tokenize(self._vocab, data, len(data), buffer, len(buffer), add_special, parse_special)
        return list(buffer[:count])

    def prompt_tokens(self, text: str) -> list[int]:
        """With one BOS if the model wants one, whether or not a chat template has already written it."""
        tokens = self.tokenize(text, add_special=self.decoder_start is not None)  # an encoder's input ends in EOS
        return [self.bos, *tokens] if self.adds_bos and tokens[:1] != [self.bos] else tokens

    def piece(self, token: int, special: bool = True) -> bytes:
        buffer = ctypes.create_string_buffer(4096)
        length = self._api.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, special)
        return buffer.raw[:length]

    def token_text(self, token: int) -> str:
        return self._api.llama_vocab_get_text(self._vocab, token).decode(errors="replace") if token >= 0 else ""

    def is_control(self, token: int) -> bool:
        return bool(self._api.llama_vocab_is_control(self._vocab, token))

    def stops(self, token: int) -> bool:
        return bool(self._api.llama_vocab_is_eog(self._vocab, token))

    @contextmanager
    def _context(self, length: int, batch: int, **settings: object) -> Iterator[Any]:
        options = self._api.llama_context_default_params()
        options.n_ctx, options.n_batch = length, batch
        options.n_ubatch = batch if self.embeds or self.decoder_start is not None else min(batch, 512)
        options.n_threads = options.n_threads_batch = self._threads
        options.embeddings, options.op_offload = self.embeds, self._offload
        for name, value in settings.items():
            setattr(options, name, value)
        context = self._api.llama_init_from_model(self._model, options)
        if not context:
            raise self._failure("llama.cpp cannot run the model")
        try:
            yield context
        finally:
            self._api.llama_free(context)

    def _read(self, context: Any, prompt: Sequence[int]) -> list[int]:
        """Gives the prompt to the encoder, if there is one. Returns the tokens that the decoder begins with."""
        if self.decoder_start is None:
            return list(prompt)
        array = (self._api.llama_token * len(prompt))(*prompt)
        if self._api.llama_encode(context, self._api.llama_batch_get_one(array, len(prompt))):
            raise self._failure("llama.cpp cannot run the encoder")
        return [self.decoder_start]

    def require_plain_decoder(self, purpose: str) -> None:
        if self.decoder_start is not None:
            raise UserError(
                f"ggufmake cannot {purpose} an encoder-decoder model.",
                "Such a model takes the types that need no imatrix, and runs in llama-completion.",
            )

    def _decode(self, context: Any, tokens: Sequence[int], every_output: bool = False) -> None:
        array = (self._api.llama_token * len(tokens))(*tokens)  # the batch only points at it
        batch = self._api.llama_batch_get_one(array, len(tokens))
        if every_output:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if self._api.llama_decode(context, batch):
            raise self._failure("llama.cpp cannot run the model")

    @property
    def _exact_settings(self) -> dict[str, object]:
        api = self._api
        return {
            "type_k": api.GGML_TYPE_F32,
            "type_v": api.GGML_TYPE_F32,
            "flash_attn_type": api.LLAMA_FLASH_ATTN_TYPE_DISABLED,
            "pooling_type": api.LLAMA_POOLING_TYPE_NONE,
        }

    def outputs(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """Each position's logits or, for an embedding model, its vector, as exactly as llama.cpp can compute them.

        An encoder-decoder model is made to repeat the tokens.
        """
        api = self._api
        with self._context(len(tokens), len(tokens), **self._exact_settings) as context:
            self._decode(context, [*self._read(context, tokens), *tokens][: len(tokens)], every_output=True)
            if self.embeds:
                data, width = api.llama_get_embeddings(context), api.llama_model_n_embd_out(self._model)
            else:
                data, width = api.llama_get_logits(context), self.vocab_size
            return np.ctypeslib.as_array(data, (len(tokens), width)).copy()

    def embedding(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """One vector for a text, pooled as the file says or else by the mean."""
        api = self._api
        pooling = int(self.metadata(f"{self.architecture}.pooling_type") or 0)
        if pooling not in (api.LLAMA_POOLING_TYPE_CLS, api.LLAMA_POOLING_TYPE_LAST):
            pooling = api.LLAMA_POOLING_TYPE_MEAN
        with self._context(len(tokens), len(tokens), pooling_type=pooling) as context:
            self._decode(context, tokens, every_output=True)
            width = api.llama_model_n_embd_out(self._model)
            return np.ctypeslib.as_array(api.llama_get_embeddings_seq(context, 0), (width,)).copy()

    def generate(self, prompt: Sequence[int], limit: int, temperature: float, seed: int, progress: Progress) -> Reply:
        """Raises FloatingPointError if any logit is not finite."""
        with self._context(len(prompt) + limit, len(prompt)) as context:
            self._decode(context, self._read(context, prompt))
            return self._go_on(context, limit, temperature, seed, progress)

    def _go_on(self, context: Any, limit: int, temperature: float, seed: int, progress: Progress) -> Reply:
        random, stopped, started = np.random.default_rng(seed), False, time.perf_counter()
        pieces: list[bytes] = []
        while len(pieces) < limit:
            logits = np.ctypeslib.as_array(self._api.llama_get_logits_ith(context, -1), (self.vocab_size,))
            if not finite(logits):
                raise FloatingPointError
            token = sample(logits, temperature, random)
            if stopped := self.stops(token):
                break
            pieces.append(self.piece(token, special=False))
            self._decode(context, [token])
            progress.add()
        speed = len(pieces) / (time.perf_counter() - started)
        # The limit may fall inside a character, whose first bytes are then left out.
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(b"".join(pieces), final=stopped)
        return Reply(text, len(pieces), round(speed, 1), stopped)


def finite(values: NDArray[np.float32]) -> bool:
    return bool(np.isfinite(values).all())


def sample(logits: NDArray[np.float32], temperature: float, random: np.random.Generator) -> int:
    if not temperature:
        return int(logits.argmax())
    likeliest = np.sort(np.argpartition(logits, -40)[-40:])  # llama.cpp's default top-k
    return int(likeliest[(logits[likeliest] / temperature + random.gumbel(size=40)).argmax()])
