"""Reads a config from a YAML or JSON file."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from gradtx.core.messages import brief, shortened

SUFFIXES = (".yaml", ".yml", ".json")


def load(path: str | os.PathLike[str]) -> Any:
    path = Path(path).expanduser()
    data = path.read_bytes()
    try:
        config = json.loads(data, object_pairs_hook=_mapping) if path.suffix.lower() == ".json" else _from_yaml(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {shortened(error, 400)}") from None
    if config is None:
        raise ValueError(f"{path} is empty. It must hold a list of stages.")
    return config


def _from_yaml(data: bytes) -> Any:
    try:
        import yaml
    except ImportError:
        raise ImportError("A chain in a YAML file needs PyYAML: pip install pyyaml.") from None

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            _mapping([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return node

    try:
        return yaml.load(data, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Both libraries would keep only the last value of a key that is given twice."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"one mapping has the key {brief(repeated[0])} twice")
    return dict(pairs)
