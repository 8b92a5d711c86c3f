import shutil

import pytest

import tiny_models
from ggufmake import paths
from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml
from stand_in_hub import StandInHub
from workfolder import WorkFolder

LONGEST_FILES = ("test_own_llama_cpp", "test_any_history", "test_upgrade", "test_recipes", "test_staleness")


def pytest_collection_modifyitems(items):
    """So that no worker is left with a long file at the end."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


@pytest.fixture(scope="session")
def build():
    return Build(threads=2)


@pytest.fixture(scope="session")
def ggml(build):
    return Ggml(build)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a small Llama that has a chat template. Shared: copy it before changing it."""
    return tiny_models.llama(tmp_path_factory.mktemp("sources") / "tiny")


@pytest.fixture(scope="session")
def _converted(tmp_path_factory, tiny):
    work = WorkFolder(tmp_path_factory.mktemp("converted"))
    work.configure(models={"tiny": {"source": str(tiny)}}, quants=["q4_k_m"])
    work.make()
    return work


@pytest.fixture
def work(tmp_path):
    """An empty work folder."""
    return WorkFolder(tmp_path / "work")


@pytest.fixture
def built(_converted, tmp_path):
    """A work folder of its own in which `tiny` is already converted, quantized to q4_k_m and summed up."""
    return _converted.copy(tmp_path / "work")


@pytest.fixture
def code(tmp_path):
    """A copy of ggufmake that a test may edit. A work folder runs it after `use_code`."""
    root = tmp_path / "checkout"
    for name in ("scripts", "rules", "profiles", "envs"):
        shutil.copytree(paths.WORKFLOW / name, root / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(paths.WORKFLOW / name, root)
    return root


@pytest.fixture
def hub():
    with StandInHub() as server:
        yield server
