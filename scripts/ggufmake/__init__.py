"""make for GGUF files. docs/other-tools.md describes what this package exports."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ggufmake.api import check, quantize
    from ggufmake.commands.vetting.verdict import Verdict
    from ggufmake.errors import UserError
    from ggufmake.paths import SNAKEFILE
    from ggufmake.results import Quantized, QuantizedFile

__version__ = "0.2.0"
__all__ = ["SNAKEFILE", "Quantized", "QuantizedFile", "UserError", "Verdict", "check", "quantize"]

_HOMES = {"SNAKEFILE": "paths", "UserError": "errors", "Quantized": "results", "QuantizedFile": "results"}


def __getattr__(name: str) -> Any:
    """Every job imports this package, so it imports nothing until it is asked."""
    if name not in __all__:
        raise AttributeError(f"module 'ggufmake' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ggufmake.{_HOMES.get(name, 'api')}"), name)
