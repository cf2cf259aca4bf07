"""A run's results as text: the line after each round, and the closing table."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.filesize import decimal

from fedsap_app.common.errors import listing
from fedsap_app.common.tables import percent, table
from fedsap_app.evaluation.scores import REPRESENTATION, RULES, Gain

LONGEST_TABLE = 31
PAIRED = ("accuracy", "head"), ("balanced_accuracy", "head"), ("accuracy", "all_classes")


def round_detail(row: Mapping[str, Any], evaluated: Mapping[str, Any]) -> str:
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
        f"{rule} {percent(evaluated[f'validation/{rule}'])}"
        for rule in ("head", "prototype")
        if f"validation/{rule}" in evaluated
    ]
    if accuracies:
        detail += f"; validation after round {row['round'] - 1}: {', '.join(accuracies)}"
    return detail


def closing_table(summary: Mapping[str, Any], by_site: bool) -> list[str]:
    """With `by_site`, the sites and classes are real ones, and each gets a row."""
    scored = summary["accuracy"]["head"] is not None
    lines = []
    if scored and (by_site or gains(summary)):
        lines += _if_short(site_rows(summary), "Each site's results")
    if scored and by_site:
        lines += _if_short(class_rows(summary), "Each class's recall and confusions")
    titles = {"head": "head", "prototype": "prototype", "all_classes": "all classes"}
    columns = {
        "test": summary["accuracy"],
        "balanced": summary["balanced_accuracy"],
        "validation": summary["validation"],
    }
    if summary["alone"]:
        columns["test, alone"] = summary["alone"]["accuracy"]
    rows = [[titles[r], *(percent(column[r]) for column in columns.values())] for r in RULES]
    lines += table([["Mean accuracy", *columns], *rows])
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
    if summary["untested_classes"]:
        lines.append(f"Too rare to test   {listing(summary['untested_classes'])}")
    if summary["not_evaluated"]:
        lines.append(f"Not evaluated      {listing(summary['not_evaluated'])}")
    return lines


def privacy_notes(summary: Mapping[str, Any]) -> list[str]:
    privacy = summary.get("privacy") or {}
    notes = (
        ["Secure sums: of the uploads, the server saw only totals."]
        if privacy.get("secure_sum")
        else []
    )
    if privacy.get("epsilon"):
        where = "stay in each site's log" if summary["accuracy"]["head"] is None else "are exact"
        notes.append(
            f"ε = {privacy['epsilon']:g}, δ = {privacy['delta']:g} per image. Scores {where}."
        )
        notes[-1] += "" if summary["accuracy"]["head"] is None else " Real sites would keep them."
    return notes


def short_findings(summary: Mapping[str, Any]) -> dict[str, str]:
    """Those of a method's own findings that are a word or a number."""
    findings = summary.get("findings", {}).items()
    return {k.replace("_", " "): str(v) for k, v in findings if isinstance(v, str | int | float)}


def gains(summary: Mapping[str, Any]) -> dict[str, Gain]:
    return {name: Gain(**s["gain"]) for name, s in summary["per_client"].items() if s.get("gain")}


def losing(name: str, gain: Gain) -> str | None:
    """What a site that scores below its own model is told."""
    if gain.difference >= 0:
        return None
    sure = "That is more than chance" if gain.high < 0 else "That may be chance"
    return f"{name} does worse than alone on its own test images: {gain} points. {sure}."


def site_rows(summary: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A header, and a row for each site that was scored. Empty columns are left out."""
    sites = {name: site for name, site in summary["per_client"].items() if "accuracy" in site}
    gained = gains(summary)
    rows = [["Site", "test images", "head", "alone", "gain (95%)", "verdict", "trust"]]
    rows[0] += ["balanced", "alone", "all classes", "alone"]
    for name, site in sites.items():
        cells = [
            percent(each[measure][rule] if each else None)
            for measure, rule in PAIRED
            for each in (site, site["alone"])
        ]
        gain, trust = gained.get(name), site.get("choices", {}).get("trust")
        verdict = [str(gain), gain.verdict] if gain else ["-", "-"]
        verdict.append(f"{trust:g}" if isinstance(trust, float) else "-")
        rows.append([name, str(site["test_images"]), *cells[:2], *verdict, *cells[2:]])
    filled = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return list(zip(*filled, strict=True))


def class_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    rows = [["Class (head)", "correct", "recall", "most often taken for"]]
    for name, row in summary["per_class"].get("head", {}).items():
        wrong = [f"{other} ({n})" for other, n in row["predicted_as"].items() if other != name]
        fraction = f"{row['correct']}/{row['images']}"
        rows.append([name, fraction, percent(row["recall"]), wrong[0] if wrong else "-"])
    return rows


def _if_short(rows: Sequence[Sequence[str]], what: str) -> list[str]:
    return [*(table(rows) if len(rows) <= LONGEST_TABLE else [f"{what} are in summary.json."]), ""]
