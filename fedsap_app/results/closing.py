"""A run's results as text: the line after each round, and the closing table."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.filesize import decimal

from fedsap_app.common.errors import listing
from fedsap_app.common.names import site_label
from fedsap_app.common.tables import percent, table
from fedsap_app.config.schema import Settings
from fedsap_app.privacy.cohort import privacy_notes
from fedsap_app.results.measures import Measures
from fedsap_app.results.progress import Progress
from fedsap_app.results.scores import REPRESENTATION, RULES
from fedsap_app.results.site_tables import (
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

MOST_SENTENCES, FEW_CASES = 32, 100
LONGEST_TABLE, MOST_COLUMNS = 32, 6
LEGEND = "These are the classifiers that `fedsap predict` uses. In brackets are 95% intervals."


def opening_sentences(summary: Mapping[str, Any], by_site: bool) -> list[str]:
    """One for each site, or two about all clients where those are parts drawn by lot."""
    sites = {
        name: site
        for name, site in summary["per_client"].items()
        if site.get("model") and site["model"].get("named") is not None
    }
    if not sites:
        return []
    if not by_site or len(sites) > MOST_SENTENCES:
        return _about_all(summary, list(sites.values()))
    normal, classes = summary.get("normal"), len(summary["classes"])
    return [
        site_sentence(
            site_label(name, summary["clients"]), Measures(**site["model"]), classes, normal
        )
        for name, site in sites.items()
    ]


def site_sentence(site: str, model: Measures, classes: int, normal: str | None) -> str:
    """By the site's test images if they have every class, and else by all that was measured."""
    named = len(model.named or ())
    share = "both" if classes == 2 else f"all {classes}"
    text = f"{site} is shown to name {share if named == classes else f'{named} of the {classes}'}"
    text += " classes"
    missed, false_alarms = model.missed, model.false_alarms
    if model.overall is not None and model.classes_tested < classes:
        is_abroad = any(each.where == "elsewhere" for each in model.found.values())
        text += f", with a balanced accuracy of {model.text('overall')}"
        text += ", measured partly at other sites" if is_abroad else " on its held-out images"
        if normal in model.found:
            missed, false_alarms = model.found[normal].wrongly, 1 - model.found[normal].share
    elif model.balanced_accuracy is not None:
        text += f", with a balanced accuracy of {model.text('balanced_accuracy')}"
        text += " on its test images" if model.classes_tested == classes else " on its own classes"
        if model.classes_tested == classes and _is_steadier(model):
            text += f", and {model.text('overall')} with cross-validation"
    errors = [] if missed is None else [f"misses {missed:.0%} of findings"]
    if false_alarms is not None:
        errors.append(f"raises a false alarm on {false_alarms:.0%} of normal cases")
    return f"{text}; it {' and '.join(errors)}." if errors else f"{text}."


def _is_steadier(model: Measures) -> bool:
    """Whether the test images are few, and cross-validation has added many more."""
    tested, overall = model.estimate("balanced_accuracy"), model.estimate("overall")
    return bool(tested and overall and tested.groups < min(FEW_CASES, overall.groups / 2))


def _about_all(summary: Mapping[str, Any], sites: list[Mapping[str, Any]]) -> list[str]:
    classes, model = len(summary["classes"]), summary["model"]
    held = fmean(len(site["class_counts"]) or site["model"]["classes_tested"] for site in sites)
    named = fmean(len(site["model"]["named"]) for site in sites)
    sentences = [
        f"A client has images of about {held:.0f} of the {classes} classes, and is shown to name "
        f"about {named:.0f}."
    ]
    if model["balanced_accuracy"] is None:
        return sentences
    text = f"Its balanced accuracy is {percent(model['balanced_accuracy'])} on its own classes"
    if model["all_classes"] is not None:
        text += f", and {percent(model['all_classes'])} on all {classes}"
    if alone := summary["alone"] and summary["alone"]["model"]:
        figures = (alone[key] for key in ("balanced_accuracy", "all_classes"))
        each = " and ".join(percent(figure) for figure in figures if figure is not None)
        text += f". Training alone, it would get {each}"
    return [*sentences, f"{text}."]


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
    accuracies = []
    for rule in ("head", "prototype") if by_rule else ("head",):
        if f"validation/{rule}" in evaluated:
            figure = percent(evaluated[f"validation/{rule}"])
            accuracies.append(f"{rule} {figure}" if by_rule else figure)
    if accuracies:
        detail += f"; validation after round {row['round'] - 1}: {', '.join(accuracies)}"
    return detail


def _score_tables(summary: Mapping[str, Any], by_site: bool) -> list[str]:
    rows = score_rows(summary, by_site)
    lines = [*table(rows if len(rows) <= LONGEST_TABLE else [rows[0], rows[-1]]), ""]
    legends = [LEGEND, *legend(summary)]
    if by_site:
        models = site_models(summary)
        if 0 < len(models) <= MOST_COLUMNS:
            lines += _if_short(found_rows(models, summary["classes"]), "The shares that are found")
            legends.append(FOUND_LEGEND)
        if gains(summary):
            lines += _if_short(gain_rows(summary), "Each site's gains")
        lines += _if_short(class_rows(summary), "Each class's results")
    if thresholds := threshold_rows(summary):
        lines += _if_short(thresholds, "The thresholds")
    return lines + legends


def closing_table(summary: Mapping[str, Any], settings: Settings, progress: Progress) -> list[str]:
    """Sites and classes get a row each where they are real ones."""
    lines = []
    if is_scored(summary):
        lines += _score_tables(summary, by_site=progress.has_named_sites(settings))
        if progress.shows_rules(settings):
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
