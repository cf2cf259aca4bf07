"""Building settings from a preset, then a file, then overrides."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from fedsap_app.common.errors import InputError, suggest
from fedsap_app.common.files import shipped
from fedsap_app.config import plugins
from fedsap_app.config.mistakes import explain
from fedsap_app.config.registry import short_name
from fedsap_app.config.schema import Settings
from fedsap_app.config.section import Names, Section, put_nested
from fedsap_app.config.yaml_text import parse_yaml, read_yaml
from fedsap_app.results.migrations.keys import with_todays_keys

Overrides = Iterable[str] | Mapping[str, Any]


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
    """By dotted key, without other methods' sections."""
    values, unused = settings.model_dump(mode="json"), settings.unused_sections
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
