"""`report.html`: one self-contained page, with its tables and figures also saved beside it."""

import base64
import io
import warnings
from pathlib import Path

import matplotlib as mpl
from jinja2 import Environment

from fedsap_app.common.files import replacing, write_atomically
from fedsap_app.report.chart import STYLE, Chart
from fedsap_app.report.clients import client_charts
from fedsap_app.report.curves import curves
from fedsap_app.report.embedding import embedding_chart
from fedsap_app.report.results import tabulate, tabulate_encoders, to_csv
from fedsap_app.report.subject import Subject
from fedsap_app.report.tallies import tally_charts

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
th:first-child, td:first-child { text-align: left }
</style>
<h1>{{ title }}</h1>
<p>{{ setting }}</p>
{% for results in tables %}<div class="wide"><table>
<tr>{% for cell in results.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in results.rows %}<tr>{% for cell in row %}
<td{% if cell | length > 30 %} class="long"{% endif %}>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>
<p>{{ results.notes | join(" ") }}</p>{% endfor %}
{% for chart, picture in charts %}
<h2>{{ chart.title }}</h2>
<p>{{ chart.caption }}</p>
<img alt="{{ chart.title }}" width="{{ (chart.figure.get_figwidth() * 110) | int }}"
     src="data:image/png;base64,{{ picture }}">
{% endfor %}
{% if config %}<h2>Settings</h2>
<details><summary>Those of the first run</summary><pre>{{ config }}</pre></details>{% endif %}
</html>
"""


def write_report(folder: str | Path) -> Path:
    """Write the page of a finished run or comparison, and return its path."""
    subject = Subject.open(Path(folder).expanduser().resolve())
    root, tables = subject.folder, [tabulate(subject)]
    write_atomically(root / "results.csv", to_csv(tables[0].numbers))
    if encoders := tabulate_encoders(subject):
        tables.append(encoders)
        write_atomically(root / "encoders.csv", to_csv(encoders.numbers))
    write_atomically(root / "results.md", "\n".join(table.markdown() for table in tables))
    write_atomically(root / "results.tex", "\n".join(table.latex() for table in tables))
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        charts = [
            *curves(subject),
            *tally_charts(subject),
            *client_charts(subject),
            embedding_chart(subject),
        ]
        pictures = [(chart, _save(chart, root / "figures")) for chart in charts if chart.numbers]
    for chart in (chart for chart in charts if not chart.numbers):  # From an earlier report.
        for suffix in "pdf", "csv":
            (root / "figures" / f"{chart.name}.{suffix}").unlink(missing_ok=True)
    methods = dict.fromkeys(group.entry.method for group in subject.groups)
    first = subject.distinct[0].first if subject.distinct else None
    page = (
        Environment(autoescape=True)
        .from_string(TEMPLATE)
        .render(
            title=", ".join(methods),
            setting=_setting(subject) if first else "No run finished.",
            tables=tables,
            charts=pictures,
            config=first and first.config.read_text("utf-8"),
        )
    )
    write_atomically(root / "report.html", page)
    return root / "report.html"


def _setting(subject: Subject) -> str:
    run = subject.distinct[0].first
    settings, summary, progress = run.settings(), run.read_summary(), run.progress()
    data = f"{Path(settings.data.source).name}, {settings.data.partition} partition"
    data = data if progress and progress.venue.clients_in_run_folder else "Real sites"
    return (
        f"{data}; {summary['clients']} clients; "
        f"{', '.join(settings.model.name)}; rounds: {summary['rounds']}."
    )


def _save(chart: Chart, folder: Path) -> str:
    """Save the figure as PDF and its numbers as CSV, and return it as base64 PNG."""
    write_atomically(folder / f"{chart.name}.csv", to_csv(chart.numbers))
    picture = io.BytesIO()
    chart.figure.savefig(picture, format="png", dpi=150)
    chart.figure.set_layout_engine("none")  # Laying out is the slow part, and once is enough.
    with replacing(folder / f"{chart.name}.pdf") as scratch:
        chart.figure.savefig(scratch, format="pdf")
    return base64.b64encode(picture.getvalue()).decode()
