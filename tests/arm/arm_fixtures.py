"""Stands in for conftest.py under qemu, where only ggml is built."""

import os
import platform
from pathlib import Path

import pytest

from ggufmake.llama.build import Build
from ggufmake.llama.ggml import Ggml


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if "fresh_process" not in item.fixturenames]


@pytest.fixture(scope="session")
def build():
    assert platform.machine() == "aarch64"
    build = Build()
    build.__dict__["folder"] = Path(os.environ["ARM_BUILD"])
    return build


@pytest.fixture(scope="session")
def ggml(build):
    return Ggml(build)
