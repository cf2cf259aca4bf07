"""Writes the pages on settings, commands and Python from the code: python docs/generate.py"""

import ast
import inspect
import re
import textwrap
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Literal, get_args, get_origin

import click
import typer
from pydantic import BaseModel

import fedsap_app
from fedsap_app import cli
from fedsap_app.config.loading import presets
from fedsap_app.config.registry import Traits
from fedsap_app.config.schema import Settings
from fedsap_app.deploy.layout import SiteSettings

NOTICE = "<!-- docs/generate.py writes this page from the code. -->"
SETTINGS_OPENING = """\
Settings come from a preset, then from a YAML file, and then from `key=value` on the command line.
Later ones win. Lists are separated by commas, and `null` gives an optional setting back its
default. Relative paths start from the working directory.

```yaml
preset: mnist          # an optional starting point
rounds: 50
train: {lr: 1e-3}
fedsap.ramp: cosine    # dotted keys work too
```

A file is UTF-8 or UTF-16. It may have 1 MB, 20 levels, and 200,000 values with its aliases
expanded."""
PYTHON_OPENING = """\
Import all of these from `fedsap_app`.
[Python and your own parts](../how-to/python.md) has examples.
`fedsap_app.client_app` is the ClientApp."""
MEMBERS = {
    "Classifier": "predict probabilities distances evaluate export_onnx",
    "Method": "initial_state broadcast personal loss_weights upload_template check_upload "
    "aggregate forget conclude fresh_network start enrol",
    "Learner": "restore receive losses loss_inputs train guess upload pooling snapshot "
    "classifier batches training",
    "FedSAPStrategy": "initial_arrays",
    "Bank": "empty",
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def attribute_docstrings(kind):
    """The text under each field of a class and of its bases, by the field's name."""
    found = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("fedsap_app") or base.__name__.startswith("_"):
            continue
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for field, after in pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[field.target.id] = " ".join(after.value.value.split())
    return found


def shown(value):
    if isinstance(value, tuple):
        value = ",".join(value)
    if value in (None, "", {}):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def key_rows(kind, prefix=""):
    """A row for each key of a group of settings, and of the groups inside it."""
    meanings = attribute_docstrings(kind)
    for name, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from key_rows(type(field.default), f"{prefix}{field.alias}.")
            continue
        meaning = meanings[name]
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(map(shown, get_args(field.annotation)))}."
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        yield [f"`{prefix}{field.alias}`", shown(default), meaning]


def preset_rows():
    """A preset's opening comment says what it is."""
    for name, path in presets().items():
        comment = takewhile(lambda line: line.startswith("#"), path.read_text().splitlines())
        yield [f"`{name}`", " ".join(line.removeprefix("# ") for line in comment)]


def settings_page():
    header, groups = ["Key", "Default", "Meaning"], {}
    for row in key_rows(Settings):
        group, dot, _ = row[0].strip("`").partition(".")
        groups.setdefault(group if dot else "The run", []).append(row)
    parts = ["# Settings", SETTINGS_OPENING, "## Presets"]
    parts.append(table(["Preset", "What it is"], preset_rows()))
    for group, rows in groups.items():
        parts += [f"## {group}", table(header, rows)]
    parts += ["## site.yaml", "A real site's owner sets these, and no run can change them."]
    return [*parts, table(header, key_rows(SiteSettings))]


def commands_page():
    def sections(command, name):
        if isinstance(command, click.Group):
            for word, each in command.commands.items():
                yield from sections(each, f"{name} {word}")
        else:
            context = click.Context(command, info_name=name, terminal_width=100)
            yield from (f"## {name}", f"```text\n{command.get_help(context)}\n```")

    opening = "The exit status is 0 when done, 1 if a run failed, and 2 for bad settings or data."
    return ["# Commands", opening, *sections(typer.main.get_command(cli.app), "fedsap")]


def described(name, thing):
    """The signature without its types, and the docstring with its examples fenced."""
    signature = ""
    if not (inspect.isclass(thing) and issubclass(thing, Exception)):
        parameters = inspect.signature(thing).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        signature = str(inspect.Signature(plain))
    text = re.sub(
        r"(?m)(?:^    .*\n?)+",
        lambda example: f"```python\n{textwrap.dedent(example[0]).rstrip()}\n```\n",
        inspect.getdoc(thing),
    )
    return [f"`{name}{signature}`", text.rstrip()]


def python_page():
    parts = ["# Python", PYTHON_OPENING]
    for name in (name for name in fedsap_app.__all__ if name != "client_app"):
        thing = getattr(fedsap_app, name)
        parts += [f"## {name}", *described(name, thing)]
        for member in MEMBERS.get(name, "").split():
            parts += [f"### {name}.{member}", *described(member, getattr(thing, member))]
    rows = [
        [f"`{name}`", shown(getattr(Traits, name)), meaning]
        for name, meaning in attribute_docstrings(Traits).items()
    ]
    parts += ["## Traits", "A method declares these as attributes of its class."]
    return [*parts, table(["Attribute", "Default", "Meaning"], rows)]


def pages():
    written = {"settings": settings_page(), "commands": commands_page(), "python": python_page()}
    return {
        Path(__file__).parent / "reference" / f"{name}.md": "\n\n".join([NOTICE, *parts]) + "\n"
        for name, parts in written.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
