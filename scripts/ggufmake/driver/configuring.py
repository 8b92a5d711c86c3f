"""Loads the config together with the llama.cpp that it names, whose types the rest of it may use."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ggufmake import config
from ggufmake.errors import near
from ggufmake.llama import abilities, checkout
from ggufmake.llama.build import Build


class _ChoiceOfTree(config.Section):
    llama_cpp: config.LlamaCpp = config.LlamaCpp()


class RunConfig(config.Config):
    _build: Build

    @property
    def build(self) -> Build:
        return self._build

    def remember_tree(self) -> None:
        checkout.remember(self.llama_cpp.source, self.build.tree)


def validated(settings: Mapping[str, Any], where: str, joins_a_run: bool = False) -> RunConfig:
    """Each top-level key replaces the shipped one, so a user's models replace the shipped ones.

    A cluster job `joins_a_run`, and must use that run's tree whatever has become of the folder or the branch since.
    """
    complete = config.read(config.SHIPPED) | dict(settings)
    named = {key: value for key, value in complete.items() if key.lower().replace("-", "_") == "llama_cpp"}
    section = config.validated(_ChoiceOfTree, named, where).llama_cpp
    tree = (checkout.remembered(section.source) if joins_a_run else None) or checkout.find(section.source)
    result = config.validated(RunConfig, complete, where, abilities.types(tree))
    result._build = Build(tree, section.openblas, tuple(section.cmake_options), section.path)
    return result


def load(
    config_files: Iterable[Path] = (), overrides: Mapping[str, Any] | None = None, joins_a_run: bool = False
) -> RunConfig:
    given = config.in_force(config_files)
    where = ", ".join(map(str, given)) or "the command line"
    return validated(config.merged(given) | dict(overrides or {}), where, joins_a_run)


def of_module(settings: Mapping[str, Any], joins_a_run: bool) -> RunConfig:
    """A workflow often hands a module its whole config, so a key that is near none of ours is left to it."""
    ours = {key: value for key, value in settings.items() if near(str(key), config.Config.model_fields)}
    return validated({key.lower(): value for key, value in ours.items()}, "the module's", joins_a_run)
