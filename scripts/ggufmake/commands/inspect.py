import math
from collections import Counter
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from ggufmake import console
from ggufmake.commands import any_gguf, options
from ggufmake.llama import gguf_metadata
from ggufmake.llama.whole_gguf import WholeGguf


def _in_json(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, list):
        return [_in_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _contents(gguf: WholeGguf) -> dict[str, object]:
    return {
        "parts": gguf.parts,
        "size": gguf.size,
        "bits_per_weight": gguf.bits_per_weight,
        "types": Counter(tensor.type for tensor in gguf.tensors.values()),
        "metadata": {key: _in_json(field.value) for key, field in gguf.fields.items()},
        "tensors": [
            {"name": tensor.name, "type": tensor.type, "shape": tensor.shape, "size": tensor.size}
            for tensor in gguf.tensors.values()
        ],
    }


def _tensor_table(gguf: WholeGguf, every_layer: bool) -> str:
    """Unless `every_layer` is set, the layers' tensors of one kind, type and shape share a line."""
    counts: Counter[tuple[str, str, str]] = Counter()
    for name, tensor in gguf.tensors.items():
        block, _, rest = name.removeprefix("blk.").partition(".")
        kind = f"blk.*.{rest}" if block.isdecimal() and not every_layer else name
        counts[kind, tensor.type, "x".join(map(str, tensor.shape))] += 1
    rows = [(*row, count) for row, count in (counts.items() if every_layer else sorted(counts.items()))]
    return tabulate(rows, ("tensor", "type", "shape", "count"), disable_numparse=True)


def _describe(gguf: WholeGguf, every_layer: bool) -> str:
    types = Counter(tensor.type for tensor in gguf.tensors.values()).most_common()
    parts = f" in {len(gguf.parts)} parts" if gguf.parts[1:] else ""
    heading = (
        f"{gguf.path}: {console.size(gguf.size)}{parts}, {gguf.bits_per_weight:.2f} bits per weight\n"
        f"{console.counted(len(gguf.tensors), 'tensor')}{''.join(f', {count} {kind}' for kind, count in types)}"
    )
    keys = [f"{' '.join(key.split())[:200]} = {gguf_metadata.shown(field.value)}" for key, field in gguf.fields.items()]
    return "\n\n".join([heading, "\n".join(keys), _tensor_table(gguf, every_layer)])


@click.command()
@click.argument("file", type=options.PATH)
@click.option("--every-layer", is_flag=True, help="Give each tensor a line of its own.")
@options.as_json
@options.config_files
def inspect(file: Path, every_layer: bool, as_json: bool, config_files: tuple[Path, ...]) -> None:
    """Show any GGUF's metadata and tensor types. With --json, no value is cut."""
    with any_gguf.quietly():
        gguf = any_gguf.opened(file, any_gguf.build_for(file, config_files, None))
    console.print_json(_contents(gguf)) if as_json else print(console.inert(_describe(gguf, every_layer)))
