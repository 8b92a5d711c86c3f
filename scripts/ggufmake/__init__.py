"""make for GGUF files. docs/other-tools.md describes what this package exports."""

# Every job imports this package, and uses none of these.
lazy from ggufmake.api import check, quantize
lazy from ggufmake.commands.vetting.verdict import Verdict
lazy from ggufmake.errors import UserError
lazy from ggufmake.paths import SNAKEFILE
lazy from ggufmake.results import Quantized, QuantizedFile

__version__ = "0.2.0"
__all__ = ["SNAKEFILE", "Quantized", "QuantizedFile", "UserError", "Verdict", "check", "quantize"]
