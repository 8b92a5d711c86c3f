"""YAML whose aliases cannot blow a small text up into a huge value."""

from typing import Any

import yaml

MOST_VALUES = 100_000


class TooLargeError(yaml.YAMLError):
    problem = f"with its aliases spelt out, it holds more than {MOST_VALUES:,} values"


class Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        waiting, count = [node], 1
        while waiting:
            current = waiting.pop()
            inner = current.value if isinstance(current, yaml.CollectionNode) else []
            if (count := count + len(inner)) > MOST_VALUES:
                raise TooLargeError
            waiting += [part for item in inner for part in (item if isinstance(item, tuple) else [item])]
        return super().construct_document(node)
