"""Makes large imports quicker."""

import gc
import importlib
from types import ModuleType


def without_collecting(name: str) -> ModuleType:
    """Nearly all that an import makes stays for good, and to search it for garbage takes a quarter of the time."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
