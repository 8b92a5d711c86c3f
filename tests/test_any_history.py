"""After any edits, deletions, moves, failures and kills, a run gives a fresh build's bytes and redoes nothing.

The judge is independent of ggufmake's records: it compares the files with those of builds in empty folders.
HISTORIES=20 in the environment tries more seeds.
"""

import json
import os
import random
import shutil
import signal
import time
from contextlib import suppress
from functools import cache

import pytest

import tiny_models
from ggufmake import files
from workfolder import WorkFolder, steps_in

QUANTS = ["q4_k_m", "q5_0"]
MADE_BY = {"convert": "gguf/m.gguf", "imatrix": "imatrix/m.imatrix.gguf"}
MADE_BY |= {f"quantize {quant}": f"gguf/m-{quant}.gguf" for quant in QUANTS}
DAMAGEABLE = [*MADE_BY.values(), *(name.replace(".gguf", ".json") for name in MADE_BY.values())]
DAMAGEABLE += ["imatrix/m.corpus.txt", "vocab/m/vocab.json", "hf/m.snapshot.json", "reports/m/q5_0.stats.json"]
ROUNDS, ACTIONS_A_ROUND = 8, 3


@pytest.fixture(scope="module")
def weights(tmp_path_factory, tiny):
    return [tiny, tiny_models.llama(tmp_path_factory.mktemp("sources") / "other", seed=1)]


class User:
    def __init__(self, folder, weights, seed, checkpoint=0, text=0):
        self.work, self.weights, self.random = WorkFolder(folder), weights, random.Random(seed)
        self.checkpoint, self.text, self.source, self.moves = checkpoint, text, "source", 0
        shutil.copytree(weights[checkpoint], self.work / self.source)
        (self.work / "text.txt").write_text(tiny_models.words(text))
        self.configure()

    def configure(self, **mistakes):
        entry = {"source": self.source, "imatrix": True, "calibration_text": "text.txt", "calibration_tokens": 512}
        self.work.configure(models={"m": entry | mistakes}, quants=QUANTS)

    def overwrite(self, name, content):
        stat = (path := self.work / name).stat()
        path.write_bytes(content)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def train(self):
        self.checkpoint ^= 1
        self.overwrite(
            f"{self.source}/model.safetensors", (self.weights[self.checkpoint] / "model.safetensors").read_bytes()
        )

    def edit_the_text(self):
        self.text ^= 1
        self.overwrite("text.txt", tiny_models.words(self.text).encode())

    def touch_everything(self):
        for path in self.work.path.rglob("*"):
            os.utime(path, (0, self.random.uniform(1e9, 2e9)))

    def delete_a_file(self):
        (self.work / "models" / self.random.choice(DAMAGEABLE)).unlink(missing_ok=True)

    def truncate_a_file(self):
        if (path := self.work / "models" / self.random.choice(DAMAGEABLE)).exists():
            os.truncate(path, int(path.stat().st_size * self.random.random()))

    def delete_a_folder(self):
        names = [".snakemake", "models/.work", "models/logs", "models/hf", "models/vocab", "models/llama.cpp"]
        shutil.rmtree(self.work / self.random.choice(names), ignore_errors=True)

    def move_the_source(self):
        self.moves += 1
        self.source = (self.work / self.source).rename(self.work / f"source {self.moves}").name
        self.configure()

    def copy_the_work_folder(self):
        self.moves += 1
        copy = self.work.path.with_name(f"copy {self.moves}")
        self.work = WorkFolder(shutil.copytree(self.work.path, copy, copy_function=shutil.copyfile))

    def run_with_a_mistake(self):
        mistakes = [{"source": "./nowhere"}, {"calibration_text": "config.yaml.missing"}]
        self.configure(**self.random.choice([*mistakes, {"prompts": [{"chat": "Hi", "expect": "?!?!"}]}]))
        self.work.refuse()
        self.configure()

    def build_one_file(self):
        self.work.make(f"models/{self.random.choice(list(MADE_BY.values()))}")

    def kill_a_run(self):
        self.random.choice([self.train, self.edit_the_text, self.edit_the_text])()
        process, jobs = self.work.start(start_new_session=True), self.random.randint(1, 6)
        while jobs and (line := process.stdout.readline()):
            jobs -= line.startswith("done")
        time.sleep(self.random.uniform(0, 0.5))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, self.random.choice([signal.SIGKILL, signal.SIGTERM]))
        process.communicate()

    ACTIONS = (
        *(train, edit_the_text, touch_everything, delete_a_file, delete_a_file, truncate_a_file, truncate_a_file),
        *(delete_a_folder, move_the_source, copy_the_work_folder, run_with_a_mistake, build_one_file, kill_a_run),
    )

    def whole_files(self):
        """The digest of each step's GGUF, if it is there with the JSON that describes it."""
        found = {}
        for step, name in MADE_BY.items():
            with suppress(OSError, ValueError):
                path = self.work / "models" / name
                if json.loads(path.with_suffix(".json").read_text())["sha256"] == (digest := files.sha256(path)):
                    found[step] = digest
        return found


@pytest.fixture(scope="module")
def fresh_build(tmp_path_factory, weights):
    @cache
    def build(checkpoint, text):
        user = User(tmp_path_factory.mktemp("fresh") / "work", weights, 0, checkpoint, text)
        user.work.make()
        return user.whole_files(), (user.work / "models/reports/m/q5_0.stats.json").read_text()

    return build


def steps_of_the_model(output):
    return {step.replace(" m", "", 1) for step in steps_in(output)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 1))))
def test_a_run_gives_a_fresh_builds_bytes_and_reruns_nothing_that_is_right(seed, weights, fresh_build, tmp_path):
    user, history = User(tmp_path / "work", weights, seed), []
    for _ in range(ROUNDS):
        for action in user.random.choices(User.ACTIONS, k=ACTIONS_A_ROUND) if history else [User.kill_a_run]:
            history.append(action.__name__)
            action(user)
        expected, stats = fresh_build(user.checkpoint, user.text)
        already_right = {step for step, digest in user.whole_files().items() if digest == expected[step]}
        ran = steps_of_the_model(user.work.make())
        history.append(f"a run of {sorted(ran)}")
        assert user.whole_files() == expected and len(expected) == len(MADE_BY), history
        assert (user.work / "models/reports/m/q5_0.stats.json").read_text() == stats, history
        assert not ran & already_right, history
        assert {user.work.json(f"models/gguf/m-{quant}.json")["source"]["source"] for quant in QUANTS} == {user.source}
        assert "Nothing to be done" in user.work.make(), history
