"""Runs ggufmake in a folder, as a user would."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from ggufmake import files


class WorkFolder:
    COMMAND = (sys.executable, "-P", "-m", "ggufmake.cli")

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        # Nothing that a test runs may reach the real Hub, or the user's own cache and token.
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        self.env |= {"HF_HOME": str(self.path.parent / "hub-home"), "HF_HUB_OFFLINE": "1"}

    def __truediv__(self, name):
        return self.path / name

    def copy(self, path):
        shutil.copytree(self.path, path, symlinks=True)
        return WorkFolder(path)

    def use(self, hub):
        self.env |= {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        self.env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

    def use_code(self, checkout):
        self.env["PYTHONPATH"] = str(checkout / "scripts")

    def configure(self, **settings):
        """Sets top-level keys of config.yaml, and keeps the others."""
        file = self / "config.yaml"
        old = yaml.safe_load(file.read_text()) if file.exists() else {}
        file.write_text(yaml.safe_dump(old | settings, allow_unicode=True))

    def configure_model(self, name="tiny", **settings):
        models = yaml.safe_load((self / "config.yaml").read_text())["models"]
        self.configure(models=models | {name: models.get(name, {}) | settings})

    def start(self, *arguments, program=COMMAND, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        return subprocess.Popen([*program, *map(str, arguments)], cwd=self.path, env=self.env, **pipes | options)

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        output = process.communicate()[0]
        return process.returncode, output

    def make(self, *arguments, **options):
        """Runs a command that must succeed, and returns what it printed."""
        status, output = self.run(*arguments, **options)
        assert status == 0, output
        return output

    def refuse(self, *arguments, **options):
        """Runs a command that must fail with a message of ours, and returns what it printed."""
        status, output = self.run(*arguments, **options)
        assert status != 0 and "ggufmake error" in output and "Traceback" not in output, output
        return output

    def json(self, name):
        return json.loads((self / name).read_text())

    def digests(self):
        return {path.name: files.sha256(path) for path in (self / "models/gguf").glob("*.gguf")}

    def dates(self, pattern="models/gguf/*.gguf"):
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in self.path.glob(pattern)}

    def states(self, *arguments):
        """What `status` says of each file."""
        rows = re.findall(
            r"^(models/\S+\.\w+|\S+SUMS) +(?:[\d.]+ [MG]B)? +(\S.*)",
            self.make("status", *arguments).partition("\n\n")[0],
            re.M,
        )
        return dict(rows)

    def ran(self, *arguments):
        """The rules that a run did start."""
        return rules_in(self.make(*arguments))

    def stale(self, *arguments):
        """The rules that a run would start."""
        return rules_in(self.make(*arguments, "--dry-run"))


def rules_in(output):
    return {step.split()[0] for step in steps_in(output)}


def steps_in(output):
    """The steps that a run has ended or that a dry run lists, each as its rule and its wildcards."""
    ended = re.findall(r"^(?:done    |failed  )(.*?) \(", output, re.MULTILINE)
    listed = "".join(re.findall(r"^Would run .*\n((?:  .*\n)*)", output, re.MULTILINE))
    return {*ended, *re.findall(r"^  (.*?)  ", listed, re.MULTILINE)}
