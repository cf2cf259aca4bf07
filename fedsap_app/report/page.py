"""`report.html`: one self-contained page, with its tables and figures also saved beside it."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import yaml
from jinja2 import Environment

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import replacing, write_atomically
from fedsap_app.common.names import printable
from fedsap_app.config.loading import to_yaml
from fedsap_app.privacy.cohort import privacy_notes
from fedsap_app.report.chart import Chart, drawing
from fedsap_app.report.clients import (
    calibration_chart,
    classes_table,
    client_charts,
    confusion_chart,
    found_table,
    gains_chart,
    gains_table,
    roc_chart,
    scores_table,
    thresholds_table,
)
from fedsap_app.report.curves import curves, paper_charts, tally_charts
from fedsap_app.report.embedding import check_rounds, embedding_chart
from fedsap_app.report.images import mistakes_chart
from fedsap_app.report.results import (
    Results,
    all_scores,
    booktabs,
    tabulate,
    tabulate_encoders,
    to_csv,
)
from fedsap_app.report.subject import Subject
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.tables import is_scored, opening_sentences
from fedsap_app.results.warnings import ABOUT_THE_DATA, in_short

SIMULATION_ONLY = ("engine", "device", "workers", "together", "ray-address", "checkpoint-seconds")
DATA_AT_REAL_SITES = {"classes", "aliases", "match-case", "test-share", "labelled", "share-minimum"}
DATA_AT_REAL_SITES |= {"window", "channels", "crop", "image-size", "mean", "std", "task", "unit"}

# In a Python file, because a Flower bundle cannot carry HTML.
TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin: 2.5rem 0 0; font-size: 1.2rem }
p { margin: .3rem 0; color: #4a5568 } img { max-width: 100% } .wide, pre { overflow-x: auto }
table { border-collapse: collapse; margin: 1.2rem 0 .6rem; font-variant-numeric: tabular-nums }
th, td { font-size: .9rem; padding: .35rem .5rem; text-align: right;
         border-bottom: 1px solid #dde2ea }
td { white-space: nowrap } td.long { white-space: normal; min-width: 12rem }
.result { margin: .8rem 0; font-size: 1.1rem; color: inherit }
p, td.long { overflow-wrap: anywhere }
th:first-child, td:first-child { text-align: left }
.warnings { background: #fff6e0; border-left: .3rem solid #d98200; margin: 1.2rem 0;
            padding: .5rem 1rem } .warnings p { color: inherit }
</style>
<h1>{{ title }}</h1>
<p>{{ setting }}</p>
{% for text in sentences %}<p class="result">{{ text }}</p>
{% endfor %}{% if warnings %}<div class="warnings"><strong>Warnings</strong>
{% for text in warnings %}<p>{{ text }}</p>
{% endfor %}</div>{% endif %}
{% for part in parts %}{% if part.title %}<h2>{{ part.title }}</h2>{% endif %}
{% if part.header %}<div class="wide"><table>
<tr>{% for cell in part.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.rows %}<tr>{% for cell in row %}
<td{% if cell | length > 30 %} class="long"{% endif %}>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
<p>{{ part.notes | join(" ") }}</p>
{% else %}<p>{{ part.caption }}</p>
<img alt="{{ part.title }}" width="{{ (part.figure.get_figwidth() * 110) | int }}"
     src="data:image/png;base64,{{ pictures[part.name] }}">
{% endif %}{% endfor %}
{% if config %}<h2>Settings{{ " of the first run" if is_comparison }}</h2>
<details><summary>Show them</summary><pre>{{ config }}</pre></details>{% endif %}
</html>
"""


def write_report(
    folder: str | Path,
    *,
    columns: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
    mistakes: bool = False,
    rounds: Sequence[int] = (),
) -> Path:
    """Write the page of a finished run or comparison, and return its path.

    `columns` are those of `table.tex`, and `names` are shown in place of the methods' own.
    `mistakes` adds a simulation's most confident ones, and so puts images in the page.
    `rounds` are those that the t-SNE figure shows.
    Raises `InputError` if `folder` has no results.

        write_report("runs/study", names={"local": "Each client alone"})
    """
    subject = Subject.open(Path(folder).expanduser().resolve()).renamed(names or {})
    if mistakes and subject.is_comparison:
        raise InputError(f"--mistakes takes one run. Give a folder in {subject.folder / 'runs'}.")
    check_rounds(subject, rounds)
    root = subject.folder
    tables = _write_tables(subject, columns, names or {})
    first = subject.distinct[0].first if subject.distinct else None
    with drawing():
        parts = _parts(subject, tables, mistakes, rounds)
        charts = [part for part in parts if isinstance(part, Chart) and part.numbers]
        pictures = {chart.name: _save(chart, root / "figures") for chart in charts}
    _remove_outdated(parts, set(pictures), root / "figures")
    each = (group.names.get(group.entry.method, group.entry.method) for group in subject.groups)
    methods = ", ".join(dict.fromkeys(each))
    page = (
        Environment(autoescape=True)
        .from_string(TEMPLATE)
        .render(
            title=f"{_data_names(subject)}: {methods}" if first else methods,
            sentences=_sentences(subject),
            setting=_setting(subject) if first else "No run finished.",
            parts=[part for part in parts if isinstance(part, Results) or part.numbers],
            pictures=pictures,
            warnings=_warnings(subject),
            is_comparison=subject.is_comparison,
            config=first and _settings_shown(first),
        )
    )
    write_atomically(root / "report.html", page)
    return root / "report.html"


def _remove_outdated(parts: list[Results | Chart], drawn: set[str], folder: Path) -> None:
    """Remove the figures that an earlier report had and this one has not."""
    possible = {"mistakes", *(part.name for part in parts if isinstance(part, Chart))}
    for name in possible - drawn:
        for suffix in "pdf", "csv":
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)


def _parts(
    subject: Subject, tables: list[Results], mistakes: bool, rounds: Sequence[int]
) -> list[Results | Chart]:
    """A run on named sites opens with what their owners decide from."""
    gained = gains_chart(subject)
    rest = [*curves(subject), *tally_charts(subject)]
    rest += [*client_charts(subject), embedding_chart(subject, rounds)]
    if subject.is_comparison:
        return [*tables, *paper_charts(subject), gained, *rest]
    run = subject.distinct[0].first
    summary = run.read_summary()
    settings = run.settings()
    progress = run.progress()
    model = [confusion_chart(summary), roc_chart(summary), calibration_chart(summary)]
    model += [mistakes_chart(run)] if mistakes else []
    if not is_scored(summary):
        return [*tables[1:], *rest, gained, *model]
    if not (progress and progress.has_named_sites(settings)):
        return [*tables, scores_table(summary, by_site=False), *rest, gained, *model]
    by_rule = [replace(tables[0], title="By rule")] if progress.shows_rules(settings) else []
    sites = [scores_table(summary, by_site=True), *found_table(summary), *gains_table(summary)]
    return [
        *sites,
        gained,
        *classes_table(summary),
        *thresholds_table(summary),
        *model,
        *by_rule,
        *tables[1:],
        *rest,
    ]


def _has_named_sites(run: RunFolder) -> bool:
    progress = run.progress()
    return bool(progress and progress.has_named_sites(run.settings()))


def _sentences(subject: Subject) -> list[str]:
    if subject.is_comparison or not subject.distinct:
        return []
    run = subject.distinct[0].first
    return list(map(printable, opening_sentences(run.read_summary(), _has_named_sites(run))))


def _warnings(subject: Subject) -> list[str]:
    """Return the runs' warnings. In a comparison they are those of each method's first seed."""
    found = []
    for group in subject.distinct:
        for warning in next(iter(group.summaries.values()))["warnings"]:
            # One about the data is the same under every method.
            origin = group.preset if warning["kind"] in ABOUT_THE_DATA else group.label
            if subject.is_comparison and origin:
                warning = warning | {"text": f"{origin}: {warning['text']}"}
            if warning not in found:
                found.append(warning)
    by_site = all(_has_named_sites(group.first) for group in subject.distinct)
    return list(map(printable, in_short(found, by_site)))


def _settings_shown(run: RunFolder) -> str:
    progress = run.progress()
    if progress is None or progress.is_simulated:
        return run.config.read_text("utf-8")
    settings = yaml.safe_load(to_yaml(run.settings()))
    settings["data"] = {k: v for k, v in settings["data"].items() if k in DATA_AT_REAL_SITES}
    shown = {key: value for key, value in settings.items() if key not in SIMULATION_ONLY}
    return yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def _write_tables(
    subject: Subject, columns: Sequence[str], names: Mapping[str, str]
) -> list[Results]:
    root = subject.folder
    tables = [tabulate(subject)]
    write_atomically(root / "table.tex", booktabs(tables[0], columns, names))
    write_atomically(root / "results.csv", to_csv(tables[0].numbers))
    shown = {f"Minus {method}": f"Minus {name}" for method, name in names.items()}
    tables[0] = replace(tables[0], header=[shown.get(title, title) for title in tables[0].header])
    if encoders := tabulate_encoders(subject):
        tables.append(encoders)
        write_atomically(root / "encoders.csv", to_csv(encoders.numbers))
    write_atomically(root / "results.md", "\n".join(table.markdown() for table in tables))
    write_atomically(root / "results.tex", "\n".join(table.latex() for table in tables))
    if subject.is_comparison:
        write_atomically(root / "scores.csv", all_scores(subject))
    return tables


def _data_names(subject: Subject) -> str:
    return ", ".join(dict.fromkeys(_data_name(group.first) for group in subject.distinct))


def _data_name(run: RunFolder) -> str:
    """Name the data. A table is often called `labels.csv`, so its folder is named too."""
    progress = run.progress()
    source = Path(run.settings().data.source)
    if not (progress and progress.is_simulated):
        return "Real sites"
    is_table = source.suffix.lower() in (".csv", ".tsv")
    return printable("/".join(source.parts[-2:]) if is_table else source.name)


def _setting(subject: Subject) -> str:
    """What was run, in a line. A comparison over presets gets a sentence for each."""
    firsts = {group.preset: group.first for group in reversed(subject.distinct)}
    presets = dict.fromkeys(group.preset for group in subject.distinct)
    texts = {name: _setting_of(firsts[name]) for name in presets}
    return " ".join(f"{name}: {text}" if name else text for name, text in texts.items())


def _setting_of(run: RunFolder) -> str:
    settings = run.settings()
    summary = run.read_summary()
    progress = run.progress()
    clients = "One site" if summary["clients"] == 1 else f"{summary['clients']} clients"
    if progress and progress.shows_rules(settings):
        clients += f", {settings.data.partition} partition"
    models = ", ".join(settings.model.name)
    return " ".join([f"{clients}; {models}; rounds: {summary['rounds']}.", *privacy_notes(summary)])


def _save(chart: Chart, folder: Path) -> str:
    """Save the figure as PDF and its numbers as CSV, and return it as base64 PNG."""
    write_atomically(folder / f"{chart.name}.csv", to_csv(chart.numbers))
    picture = io.BytesIO()
    chart.figure.savefig(picture, format="png", dpi=150)
    chart.figure.set_layout_engine("none")  # Laying out is the slow part, and once is enough.
    with replacing(folder / f"{chart.name}.pdf") as scratch:
        chart.figure.savefig(scratch, format="pdf")
    return base64.b64encode(picture.getvalue()).decode()
