"""Reading settings: YAML as people write it, from a preset, then a file, then overrides."""

import re
from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.files import shipped
from fedsap_app.config import plugins
from fedsap_app.config.registry import short_name
from fedsap_app.config.schema import Settings
from fedsap_app.config.section import Names, Section, explain, put_nested
from fedsap_app.results.migrations.early_files import with_todays_keys

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH, MAX_VALUES = 20, 200_000
# Web pages and word processors put these where YAML needs a plain space.
ODD_SPACE = re.compile(r"(?:^ *|(?:^ *|[{,] *)[\w.-]+:)[\u00a0\u2007\u202f\u3000]")

# A value that was forgotten after one of these keys must not turn a protection off.
LIMITS = ("epsilon", "privacy.epsilon", "budget")
Overrides = Iterable[str] | Mapping[str, Any]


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
        before = self.values
        outer = self.deepest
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


def _null_as_text(values: Any) -> Any:
    return ["null" if v is None else v for v in values] if isinstance(values, list) else values


Values = Annotated[Names, BeforeValidator(_null_as_text)]


class Study(Section):
    methods: Names = ()
    seeds: PositiveInt = 3
    vary: dict[str, Values] = Field(default_factory=dict)
    tune: dict[str, Values] = Field(default_factory=dict)
    trials: list[dict[str, str]] = Field(default_factory=list)  # Candidates that are no grid.
    rule: str = "head"


def load_settings(
    source: str | Path | Settings | None = None, overrides: Overrides = ()
) -> Settings:
    """Read a preset or a YAML file, then apply `key=value` strings or a mapping of dotted keys.

    Raises `InputError` for an unknown key or a wrong value.

        load_settings("mnist", ["rounds=5"]).rounds
    """
    if isinstance(source, Settings):
        return override(source, overrides)
    return _validate(_read(str(source)) if source else {}, overrides)


def load_over_preset(preset: str, source: str | Path | None, overrides: Overrides) -> Settings:
    """The settings of `preset`, with those of `source` and then `overrides` laid over them."""
    return _validate(_read(preset) | (_read(str(source)) if source else {}), overrides)


def override(settings: Settings, overrides: Overrides) -> Settings:
    return _validate(_flatten(settings.model_dump(mode="json")), overrides)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("conf").rglob("*.yaml"))}


def as_keys(settings: Settings) -> dict[str, Any]:
    """Return the settings by dotted key, without other methods' sections."""
    values = settings.model_dump(mode="json")
    unused = settings.unused_sections
    return _flatten({key: value for key, value in values.items() if key not in unused})


def to_yaml(settings: Settings) -> str:
    """Settings as a file that repeats the run. Other methods' sections are left out."""
    unused = settings.unused_sections
    values = {k: v for k, v in settings.model_dump(mode="json").items() if k not in unused}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def load_study(source: str | Path | Settings | None) -> Study:
    """The `compare` section of a preset or file, which is empty for most."""
    if not source or isinstance(source, Settings):
        return Study()
    sections = [content["compare"] for content in _layers(str(source)) if "compare" in content]
    try:
        return Study.model_validate(sections[-1] if sections else {})
    except ValidationError as error:
        raise InputError(
            f"{source}, under compare: {explain(error)} It holds {', '.join(Study.model_fields)}."
        ) from None


def _read(source: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for content in _layers(source):
        flat |= _flatten({key: value for key, value in content.items() if key != "compare"})
    return flat


def _layers(source: str) -> list[dict[str, Any]]:
    """The contents of a file, after those of the presets that it builds on."""
    path = presets().get(source) or Path(source).expanduser().absolute()
    if not path.is_file():
        raise InputError(
            f"{source} is not a preset, and there is no file {path}. {suggest(source, presets())}"
        )
    content = with_todays_keys(read_yaml(path))
    base = str(content.pop("preset", None) or "")
    if base and base not in presets():
        raise InputError(f"{path}: unknown preset {base!r}. {suggest(base, presets())}")
    return [*(_layers(base) if base else []), content]


def _keys(section: type[BaseModel] = Settings, prefix: str = "") -> list[str]:
    keys = []
    for field in section.model_fields.values():
        key = f"{prefix}{field.alias}"
        nested = isinstance(field.default, BaseModel)
        keys += _keys(type(field.default), f"{key}.") if nested else [key]
    return keys


_KEYS = _keys()
_SECTIONS = {key.rpartition(".")[0] for key in _KEYS if "." in key}
_FREE_FORM = ("data.aliases", "custom")  # Their keys are the user's own.


def is_meant_as_setting(key: str) -> bool:
    """Whether it is a setting, or lies in a group of them and so is probably a misspelt one."""
    key = key.replace("_", "-")
    group, dot, _ = key.partition(".")
    return key in _KEYS or bool(dot and (group in _SECTIONS or group in _FREE_FORM))


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Spell every setting as one dotted key, refusing those that do not exist."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        written = f"{prefix}{name}".strip()
        key = written.replace("_", "-")
        if written.startswith(tuple(f"{group}." for group in _FREE_FORM)):
            flat[written] = value
        elif key in _SECTIONS or key in _FREE_FORM:
            if not isinstance(value, Mapping | None):
                example = next((k for k in _KEYS if k.startswith(f"{key}.")), f"{key}.NAME")
                raise InputError(f"{key} is a group of settings. Write {example}={value}, say.")
            flat |= _flatten(value or {}, f"{key}.")
        elif key in _KEYS:
            flat[key] = as_text(value)
        else:
            raise InputError(f"Unknown setting {written!r}. {_nearest_key(key)}")
    return flat


def as_text(value: Any) -> Any:
    """A path, or a method or model that is given as an object, as a file would spell it."""
    if isinstance(value, list | tuple):
        return [as_text(item) for item in value]
    if callable(value):
        return short_name(plugins.register(value))
    return str(value) if isinstance(value, Path) else value


def _nearest_key(key: str) -> str:
    same_leaf = [known for known in _KEYS if known.split(".")[-1] == key]
    near = same_leaf or get_close_matches(key.lower(), _KEYS, n=1, cutoff=0.0)
    return f"Did you mean {' or '.join(near)}?"


def _parse_overrides(overrides: Overrides) -> Mapping[str, Any]:
    if isinstance(overrides, Mapping):
        return overrides
    parsed = {}
    for item in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = item.partition("=")
        if not equals:
            raise InputError(f"Cannot read {item!r}. Write settings as key=value, like rounds=20.")
        structured = value == "null" or (value[:1] + value[-1:] in ("[]", "{}"))
        is_template = key.strip() in ("data.columns.path", "data.layout") and value != "null"
        parsed[key] = parse_yaml(value, key) if structured and not is_template else value
    return parsed


def _validate(base: dict[str, Any], overrides: Overrides) -> Settings:
    nested: dict[str, Any] = {}
    for key, value in (base | _flatten(_parse_overrides(overrides))).items():
        put_nested(nested, key.split(".", 1 if key.startswith("custom.") else 2), value)
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        raise InputError(explain(error)) from None
