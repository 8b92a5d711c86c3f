"""The peak disk of the calm2 twin with `small_disk`, downloaded from a stand-in Hub. It needs 30 GB free.

Run it as: python bench/small_disk.py [FOLDER]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from ggufmake import config, console, files, paths
from twin import MAKE, NAME

sys.path.append(str(paths.WORKFLOW / "tests"))
from stand_in_hub import Handler, Repository, StandInHub


class FromDisk(Handler):
    """The tests' Hub holds its files in memory. Here each is a path with its SHA-256."""

    def entry(self, name, data, is_allowed):
        path, digest = data
        size = path.stat().st_size
        return {
            "type": "file",
            "path": name,
            "size": size,
            "oid": digest[:40],
            "lfs": {"oid": digest, "size": size, "pointerSize": 130},
        }

    def send_file(self, commit, name, listed):
        path, digest = listed[name]
        self.reply(200, headers={"X-Repo-Commit": commit, "ETag": f'"{digest}"', "Content-Length": path.stat().st_size})
        if self.command == "GET":
            with path.open("rb") as file:
                self.connection.sendfile(file)


def allocated(folder: Path) -> int:
    """Of this folder alone, so that the rest of the machine does not count."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                stat = Path(parent, name).lstat()
                blocks[stat.st_ino] = stat.st_blocks
    return 512 * sum(blocks.values())


def main(root: Path) -> None:
    source, work, entry = root / "source", root / "work", config.read(config.SHIPPED)["models"][NAME]
    tests = {"PYTHONPATH": str(paths.WORKFLOW / "tests")}
    subprocess.run([sys.executable, "-c", MAKE], cwd=root, env=os.environ | tests, check=True)
    files.write_json(work / "config.yaml", {"models": {NAME: entry}, "small_disk": True})
    with StandInHub(FromDisk) as hub:
        listed = {path.name: (path, files.sha256(path)) for path in source.iterdir()}
        hub.repositories[entry["source"]] = Repository({entry["revision"]: listed})
        local = {"HF_ENDPOINT": hub.address, "HF_HOME": str(work / "hub-home"), "HF_HUB_DISABLE_XET": "1"}
        command = ["ggufmake", paths.QUANT.format(model=NAME, quant="q5_k_m")]
        run, peak = subprocess.Popen(command, cwd=work, env=os.environ | local | {"no_proxy": "127.0.0.1"}), 0
        while run.poll() is None:
            peak = max(peak, allocated(work))
            if (work / paths.SNAPSHOT.format(model=NAME)).exists():  # the Hub's copy has served, and shares this disk
                shutil.rmtree(source, ignore_errors=True)
            time.sleep(0.25)
    if run.returncode:
        sys.exit(run.returncode)
    print(f"peak: {console.size(peak)}; at the end: {console.size(allocated(work))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as scratch:
        main(Path(scratch).absolute())
