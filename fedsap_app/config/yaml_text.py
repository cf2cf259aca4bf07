"""Reading YAML that people wrote, within limits."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from fedsap_app.common.errors import InputError

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH, MAX_VALUES = 20, 200_000
# Web pages and word processors put these where YAML needs a plain space.
ODD_SPACE = re.compile(r"(?:^ *|(?:^ *|[{,] *)[\w.-]+:)[\u00a0\u2007\u202f\u3000]")

# A value that was forgotten after one of these keys must not turn a protection off.
LIMITS = ("epsilon", "privacy.epsilon", "budget")


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema: YAML 1.1 misreads `1e-3`, `NO` and `010`."""

    def __init__(self, text: bytes | str) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        self.sizes: dict[int, tuple[int, int]] = {}  # Each finished node's values, and its depth.
        self.deepest = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = str(super().resolve(kind, value, implicit))
        guessed = tag.endswith((":bool", ":int", ":float", ":timestamp", ":value"))
        return self.DEFAULT_SCALAR_TAG if guessed else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts what an alias stands for, without expanding it."""
        event: Any = self.peek_event()
        before, outer = self.values, self.deepest
        self.deepest = self.depth = self.depth + 1
        self._check(event)
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):  # One inside its own anchor has no end.
            values, depth = self.sizes.get(id(node), (MAX_VALUES + 1, 0))
            self.values, self.deepest = self.values + values, self.depth + depth
        else:
            self.values += 1
            self.sizes[id(node)] = self.values - before, self.deepest - self.depth
        self._check(event)
        self.depth, self.deepest = self.depth - 1, max(outer, self.deepest)
        return node

    def _check(self, event: Any) -> None:
        if self.deepest > MAX_DEPTH:
            raise _PastLimit(event, f"it is nested over {MAX_DEPTH} deep")
        if self.values > MAX_VALUES:
            raise _PastLimit(event, f"with its aliases expanded it has over {MAX_VALUES:,} values")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                problem = f"{key.value} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in LIMITS and value.value == "":
                raise _EmptyLimit(key)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _PastLimit(Exception):
    def __init__(self, event: Any, what: str) -> None:
        super().__init__(f"line {event.start_mark.line + 1}: {what}, the limit for settings")


class _EmptyLimit(Exception):
    def __init__(self, key: Any) -> None:
        super().__init__(f"line {key.start_mark.line + 1}: {key.value} is empty")


def parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except _PastLimit as error:
        raise InputError(f"{origin}, {error}. Write plain `key: value` lines.") from None
    except _EmptyLimit as error:
        raise InputError(f"{origin}, {error}. Give it a number, or null for none.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{origin}{line}: {error.problem}. Write `key: value` lines, indented with spaces, "
            "and quote a value that starts with * or {."
        ) from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, KeyError, AttributeError):  # From a tag, as in `!!int many`.
        raise InputError(f"{origin} has a value that does not fit its !!tag. Remove it.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for settings. Data goes in data.source=.")
    text = path.read_bytes()
    for number, line in enumerate(text.decode("utf-8-sig", "replace").splitlines(), 1):
        if line.strip() and not line.strip().startswith("#") and ODD_SPACE.search(line):
            raise InputError(
                f"{path}, line {number} has a no-break space, as text copied from a web page "
                "does. Type an ordinary space in its place."
            )
    content = parse_yaml(text, str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold `key: value` lines, one for each setting.")
    return content
