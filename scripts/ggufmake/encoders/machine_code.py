"""Compiles a kernel for this CPU, keeps the machine code on disk, and loads it."""

import contextlib
import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm
lazy import platformdirs

lazy from .kernels import source_code

_lock = threading.Lock()
_loaded: dict[str, tuple[Callable[..., int], llvm.ExecutionEngine]] = {}  # the engine owns the code's memory


@cache
def _cpu() -> tuple[str, str]:
    """The CPU's name and features. Numba's two variables override them, to try out a lesser CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and name != "generic":
        with contextlib.suppress(RuntimeError):  # some systems do not tell
            features = llvm.get_host_cpu_features().flatten()
    return name or llvm.get_host_cpu_name(), features or ""


def _target() -> llvm.TargetMachine:
    name, features = _cpu()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(name, features, jit=True)


@cache
def _folder() -> Path:
    """Named after all that the code depends on, so that unlike machines can share a cache."""
    digest = hashlib.sha256(repr((llvmlite.__version__, llvm.get_process_triple(), _cpu())).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    root: str | Path | None = os.environ.get("GGUFMAKE_CACHE")
    if not root:
        root = platformdirs.user_cache_path("ggufmake")
    return Path(root, "encoders", digest.hexdigest()[:16])


def _compile(name: str) -> bytes:
    features, target = _cpu()[1].split(","), _target()
    module = llvm.parse_assembly(source_code(name, 16 if "+avx512f" in features else 8 if "+avx2" in features else 4))
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return bytes(target.emit_object(module))


def stored(name: str, make: Callable[[], bytes]) -> bytes:
    """A kernel or a table from the cache. It is made if it is missing or damaged."""
    path = _folder() / name
    with contextlib.suppress(OSError):
        found = path.read_bytes()
        if found[:32] == hashlib.sha256(found[32:]).digest():  # damaged code would crash, or worse
            return found[32:]
    content = make()
    with contextlib.suppress(OSError):  # without a writable cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return content


def run(name: str, *arguments: int) -> int:
    """Call a kernel, without the GIL."""
    if name not in _loaded:
        with _lock:
            if name not in _loaded:
                engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
                engine.add_object_file(llvm.ObjectFileRef.from_data(stored(name, partial(_compile, name))))
                engine.finalize_object()
                signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
                _loaded[name] = signature(engine.get_function_address("run")), engine
    return _loaded[name][0](*arguments)
