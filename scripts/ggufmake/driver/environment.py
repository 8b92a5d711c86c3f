"""The Python that a job runs in: ggufmake's own or, under `--sdm conda`, that of envs/conda.yaml."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from ggufmake import files, paths

CONDA = str(paths.WORKFLOW / "envs" / "conda.yaml")


def job_command(uses_conda: bool) -> str:
    python = shlex.quote(sys.executable)
    if uses_conda:
        # The package's own parent may be a site-packages, whose other contents must not leak in.
        folder = paths.WORK.absolute() / "packages" / files.digest(str(paths.PACKAGE))
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / "ggufmake").symlink_to(paths.PACKAGE)
        python = f'PYTHONPATH={shlex.quote(str(folder))} "$CONDA_PREFIX/bin/python"'
    # -P keeps the work folder, which may be a model's own, off Python's import path.
    root = "" if Path("models") == paths.ROOT else f"{paths.ROOT_VARIABLE}={shlex.quote(str(paths.ROOT))} "
    return f"{root}PYTHONHASHSEED=0 {python} -P -m ggufmake.driver.job"
