"""llama-gguf-split's command line."""

import subprocess
from pathlib import Path

from ggufmake import console
from ggufmake.errors import UserError
from ggufmake.llama.build import Build
from ggufmake.llama.gguf_file import GgufFile

MEGABYTE = 10**6
ALIGNMENT = 32
# Upper bounds on what a part's header holds besides the model's metadata.
SPLIT_KEYS = 256
TENSOR_ENTRY = 56
HEADER_ALONE = "--no-tensor-first-split"


def _options(whole: GgufFile, limit: int) -> list[str]:
    """The tool's own limit is in whole megabytes and leaves out headers. Ours holds for each file."""
    tensors = whole.tensors.values()
    sizes = [tensor.size + -tensor.size % ALIGNMENT for tensor in tensors]
    first_header = SPLIT_KEYS + min(tensor.offset for tensor in tensors)
    later_header = SPLIT_KEYS + sum(TENSOR_ENTRY + len(tensor.name.encode()) for tensor in tensors)
    if (least := max(first_header, later_header + max(sizes))) > limit:
        raise UserError(
            f"{whole.path.name} cannot be split into parts of {console.size(limit)}: no tensor or header can be cut.",
            f"Set `split_size` to at least {least // MEGABYTE + 1}MB.",
        )
    for header, options in ((first_header, []), (later_header, [HEADER_ALONE])):
        megabytes = (limit - header) // MEGABYTE
        if megabytes * MEGABYTE >= max(sizes):
            return [*options, "--split-max-size", f"{megabytes}M"]
    count = max(
        count
        for count in range(1, len(sizes) + 1)
        if all(later_header + sum(sizes[start : start + count]) <= limit for start in range(0, len(sizes), count))
    )
    return [HEADER_ALONE, "--split-max-tensors", str(count)]


def split(build: Build, whole: GgufFile, limit: int, folder: Path) -> list[Path]:
    """Writes parts of at most `limit` bytes into an empty folder, and returns them in order."""
    program, prefix = build.bin("split") / "llama-gguf-split", folder / whole.path.stem
    command = [str(program), *_options(whole, limit), str(whole.path), str(prefix)]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    if result.returncode:
        raise UserError(
            f"llama-gguf-split could not split {whole.path.name}:\n{result.stderr.strip()[-600:]}",
            f"Check that the disk has {console.size(whole.path.stat().st_size)} free for the parts.",
        )
    return sorted(folder.iterdir())
