"""Gets a model and its calibration text ready to run in torch."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from ggufmake.llama.gguf_file import GgufFile
from ggufmake.llama.quantizer import Quantizer
from ggufmake.llama.runtime import Model
from ggufmake.source import finetuned, loading
from ggufmake.stages.recipe.gptq import Hessian
from ggufmake.stages.recipe.network import USE_STOCK, Network

CHUNK, BATCH, FEWEST_BATCHES = 256, 4, 4
PANEL = 1024
HELD_OUT = 4


def machine() -> dict[str, str]:
    """What the last bits of torch's results depend on, apart from the number of threads."""
    return {"cpu": torch.cpu.get_capabilities()["cpu_name"], "kernels": torch.backends.cpu.get_cpu_capability()}


def split[Item](batches: list[Item]) -> tuple[list[Item], list[Item]]:
    """Those to fit on, and those that show how much of the gain holds on other text."""
    return [batch for place, batch in enumerate(batches) if place % HELD_OUT], batches[::HELD_OUT]


def load(
    build: Build, snapshot: Path, adapter: list[Path], base: Path, corpus: Path, scratch: Path
) -> tuple[Network, Tensor]:
    """The network, and the corpus as batches of sequences of tokens."""
    torch.set_num_threads(build.threads)
    torch.set_grad_enabled(False)
    with Model(build, base, simulated=True) as model:
        model.require_plain_decoder("measure")
        tokens, rows = model.tokenize(corpus.read_bytes().decode()), model.vocab_size
        length = min(CHUNK, model.context_length or CHUNK, len(tokens) // (BATCH * FEWEST_BATCHES))
        batches = torch.tensor(tokens[: len(tokens) - len(tokens) % (BATCH * length)]).view(-1, BATCH, length)
        if model.adds_bos:
            batches[:, :, 0] = model.bos
    source = loading.load(build.tree, *finetuned.load(snapshot, adapter), base.stem, rows, scratch).torch_model
    if source.unavailable:
        raise UserError(f"A recipe runs the model in transformers, and {source.unavailable}.", USE_STOCK)
    file, library = GgufFile(base, build), Ggml(build)
    return Network(source.model, file, library, Quantizer.changeable(build, file), batches[0]), batches


def product(
    left: Sequence[Tensor], right: Sequence[Tensor], token_weights: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """The weighted sum, over all tokens, of the outer products of two vectors. The weights add up to 1."""
    total = torch.zeros(left[0].shape[-1], right[0].shape[-1])
    for start in range(0, len(left), 4):
        a, b, weight = (torch.cat(list(each[start : start + 4])).flatten(0, 1) for each in (left, right, token_weights))
        a, b = a.to(dtype).mul_(weight[:, None].to(dtype)), b.to(dtype)
        for top in range(0, len(total), PANEL):
            first = top if left is right else 0  # half of a symmetric result is enough
            total[top : top + PANEL, first:] += a[:, top : top + PANEL].T @ b[:, first:]
    return total.triu_().add_(total.triu(1).T) if left is right else total


def hessian_terms(
    inputs: Sequence[Tensor], token_weights: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor, int]:
    """The arguments of a Hessian."""
    mean = sum(
        weight.flatten() @ given.flatten(0, 1).float() for given, weight in zip(inputs, token_weights, strict=True)
    )
    samples = sum(weight.numel() for weight in token_weights)
    return product(inputs, inputs, token_weights, dtype), torch.as_tensor(mean), samples


def hessian(network: Network, inputs: Sequence[Tensor], token_weights: Sequence[Tensor]) -> Hessian:
    """Inputs from the residual stream are so correlated that they need float32. The wide, costly ones do not."""
    is_wide = inputs[0].shape[-1] > network.embedding.weight.shape[1]
    return Hessian(*hessian_terms(inputs, token_weights, network.fastest if is_wide else torch.float32))
