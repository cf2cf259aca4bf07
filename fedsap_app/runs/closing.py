"""A run's results as text: the line after each round, and the closing table."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from fedsap_app.common.errors import listing
from fedsap_app.common.tables import percent, table
from fedsap_app.config.schema import Settings
from fedsap_app.evaluation.scores import REPRESENTATION, RULES
from fedsap_app.privacy.exposure import privacy_notes
from fedsap_app.runs.progress import Progress
from fedsap_app.runs.site_tables import (
    FOUND_LEGEND,
    class_rows,
    found_rows,
    gain_rows,
    gains,
    legend,
    score_rows,
    site_models,
    threshold_rows,
)

LONGEST_TABLE, MOST_COLUMNS = 32, 6
LEGEND = "These are the classifiers that `fedsap predict` uses. In brackets are 95% intervals."


def round_detail(row: Mapping[str, Any], evaluated: Mapping[str, Any], by_rule: bool) -> str:
    """`row` is the round's line of metrics; `evaluated` holds the scores of the round before."""
    train, detail = row["train"], ""
    weighted = [
        w * train[f"loss/{n}"] for n, w in row["loss_weights"].items() if f"loss/{n}" in train
    ]
    if "loss/cross_entropy" in train or weighted:
        detail += f", loss {train.get('loss/cross_entropy', sum(weighted)):.3f}"
    if "count/unlabelled" in train:
        detail += (
            f"; pseudo-labels {train['count/accepted']:.0f} of {train['count/unlabelled']:.0f}"
        )
        detail += f", {train['count/right']:.0f} right" if "count/right" in train else ""
    accuracies = [
        f"{rule} " * by_rule + percent(evaluated[f"validation/{rule}"])
        for rule in ("head", "prototype")[: 1 + by_rule]
        if f"validation/{rule}" in evaluated
    ]
    if accuracies:
        detail += f"; validation after round {row['round'] - 1}: {', '.join(accuracies)}"
    return detail


def closing_table(summary: Mapping[str, Any], settings: Settings, progress: Progress) -> list[str]:
    """Sites and classes get a row each where they are real ones."""
    by_site, lines = progress.has_named_sites(settings), []
    if is_scored(summary):
        rows = score_rows(summary, by_site)
        lines += [*table(rows if len(rows) <= LONGEST_TABLE else [rows[0], rows[-1]]), ""]
        found = site_models(summary) if by_site else {}
        if found and len(found) <= MOST_COLUMNS:
            lines += _if_short(found_rows(found, summary["classes"]), "The shares that are found")
        if gains(summary) and by_site:
            lines += _if_short(gain_rows(summary), "Each site's gains")
        lines += _if_short(class_rows(summary), "Each class's results") if by_site else []
        lines += _if_short(rows, "The thresholds") if (rows := threshold_rows(summary)) else []
        lines += [LEGEND, *legend(summary)]
        lines += [FOUND_LEGEND] if found and len(found) <= MOST_COLUMNS else []
    if is_scored(summary) and progress.shows_rules(settings):
        lines += ["", *table(_rule_rows(summary))]
    if sampled := summary.get("sampled"):
        each = ", ".join(f"{rule} {percent(value)}" for rule, value in sampled.items())
        lines += ["", f"Sampled clients before training, pooled, over the last rounds: {each}"]
    if measures := summary.get("representation"):
        shown = [
            [title, percent(measures[key]) if is_accuracy else f"{measures[key]:.2f}"]
            for key, (title, is_accuracy) in REPRESENTATION.items()
            if is_accuracy or measures.get(key) is not None
        ]
        lines += ["", *table([["The encoder, on all clients' images", "test"], *shown])]
    up, down = (decimal(round(summary["bytes_per_round"][way])) for way in ("up", "down"))
    lines += ["", f"Sent per round     {up} up, {down} down"]
    lines.append(f"Seconds per round  {summary['seconds_per_round']:.2f}")
    lines += [f"Privacy            {text}" for text in privacy_notes(summary)]
    lines += [f"{what.capitalize():18} {found}" for what, found in short_findings(summary).items()]
    if summary["not_evaluated"]:
        lines.append(f"Not evaluated      {listing(summary['not_evaluated'])}")
    return lines


def is_scored(summary: Mapping[str, Any]) -> bool:
    return bool(summary["model"] and summary["model"]["accuracy"] is not None)


def _rule_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    columns = {
        "test": summary["accuracy"],
        "balanced": summary["balanced_accuracy"],
        "validation": summary["validation"],
    }
    if summary["alone"]:
        columns["test, alone"] = summary["alone"]["accuracy"]
    rules = [rule for rule in RULES if summary["accuracy"][rule] is not None]
    rows = [[r.replace("_", " "), *(percent(each[r]) for each in columns.values())] for r in rules]
    return [["Mean accuracy by rule", *columns], *rows]


def short_findings(summary: Mapping[str, Any]) -> dict[str, str]:
    """Those of a method's own findings that are a word or a number."""
    findings = summary.get("findings", {}).items()
    return {k.replace("_", " "): str(v) for k, v in findings if isinstance(v, str | int | float)}


def _if_short(rows: Sequence[Sequence[str]], what: str) -> list[str]:
    return [*(table(rows) if len(rows) <= LONGEST_TABLE else [f"{what} are in summary.json."]), ""]
