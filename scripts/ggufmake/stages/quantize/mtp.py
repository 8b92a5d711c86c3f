"""Keeps the low-bit types from failing on a model's MTP layers, which draft tokens, and which an imatrix lacks."""

from ggufmake.llama import imatrix_file
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import MAY_NEED_IMATRIX, Quantizer, TypePlan

UNGUIDED_TYPE = "q4_K"


def pins(quantizer: Quantizer, plan: TypePlan, source: GgufFile) -> dict[str, str]:
    """A type that needs no imatrix, for just the tensors of those layers at which llama-quantize would stop."""
    refused = {*MAY_NEED_IMATRIX} - (set() if quantizer.quant == "q2_k_s" else {"q2_K"})
    if not quantizer.imatrix or refused.isdisjoint(plan.types.values()):
        return {}
    first = min((int(name.split(".")[1]) for name in source.tensors if ".nextn." in name), default=None)
    if first is None:
        return {}
    measured = imatrix_file.sums(quantizer.imatrix, quantizer.build)
    unmeasured = (name for name in plan.types if name.startswith("blk.") and name not in measured)
    return {
        name: UNGUIDED_TYPE for name in unmeasured if int(name.split(".")[1]) >= first and plan.types[name] in refused
    }
