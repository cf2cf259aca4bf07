"""A run's results as text: opening sentences, and the rows that the screen and the report share."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from rich.filesize import decimal

from fedsap_app.common.errors import counted, listing
from fedsap_app.common.names import MODEL, percent, site_label, table
from fedsap_app.config.schema import Settings
from fedsap_app.privacy.cohort import privacy_notes
from fedsap_app.results.measures import REPRESENTATION, RULES, ClassMeasures, Gain, Measures
from fedsap_app.results.progress import Progress

Rows = list[list[str]]  # The first is the header.
MEAN = "Mean"
GAIN_LEGEND = (
    "Alone is what a site reaches without the others. Trust is what one of their images counts for "
    "in telling its own classes apart; it gets the classes that it lacks whatever the trust."
)
FOUND_LEGEND = (
    "Found is the share of a class's cases that get its name, on test images and by "
    "cross-validation, here or elsewhere. (!) marks a share that may be chance."
)
MOST_SENTENCES, FEW_CASES = 32, 100
LONGEST_TABLE, MOST_COLUMNS = 32, 6
LEGEND = "These are the classifiers that `fedsap predict` uses. In brackets are 95% intervals."


def gains(summary: Mapping[str, Any]) -> dict[str, Gain]:
    return {name: Gain(**s["gain"]) for name, s in summary["per_client"].items() if s.get("gain")}


def score_rows(summary: Mapping[str, Any], by_site: bool = True, in_full: bool = False) -> Rows:
    """A row for each site that has test images, and one for their mean."""
    sites = [
        (site_label(name, summary["clients"]), site.get("model"), site.get("unseen"))
        for name, site in summary["per_client"].items()
    ]
    tested = [site for site in sites if site[1] and site[1]["test_images"]]
    shown = list(tested) if by_site else []
    if len(tested) > 1 or not by_site:
        shown.append((MEAN, summary["model"], summary.get("unseen")))
    measures = _shown_measures(summary, in_full)
    # Thresholds move accuracy, so there it is the ranking that compares two classifiers.
    compared = "auroc" if has_thresholds(summary) else "balanced_accuracy"
    rows = [["Site", "test images", *measures, "commonest class", "unseen"]]
    for name, figures, elsewhere in shown:
        model = Measures(**figures)
        unseen = (elsewhere or {}).get(compared)
        images = model.test_images
        groups = model.test_cases or model.test_groups
        tests = f"{images} in {counted(groups, 'group')}" if groups < images else str(images)
        last = _area(unseen) if has_thresholds(summary) else percent(unseen)
        rows.append(
            [name, tests, *map(model.text, measures.values()), percent(model.baseline), last]
        )
    return _filled(rows, only="unseen")


def _shown_measures(summary: Mapping[str, Any], in_full: bool) -> dict[str, str]:
    """Return the measures that get a column, by its title."""
    measures = {"balanced": "balanced_accuracy"}
    if has_thresholds(summary):
        measures = {"sensitivity": "sensitivity", "specificity": "specificity"}
    if summary.get("normal") is not None:
        measures |= {"missed": "missed", "false alarms": "false_alarms"}
    measures |= {"accuracy": "accuracy", "AUROC": "auroc"}
    if in_full and "missed" not in measures:  # The page has no room for both.
        measures["average precision"] = "average_precision"
    return measures


def site_models(summary: Mapping[str, Any]) -> dict[str, Measures]:
    """Return the models that say how often they find each class, by their sites' names."""
    return {
        site_label(name, summary["clients"]): Measures(**site["model"])
        for name, site in summary["per_client"].items()
        if site.get("model") and site["model"].get("found")
    }


def found_rows(models: Mapping[str, Measures], classes: Sequence[str]) -> Rows:
    """A row for each class and one for their mean, with a column for each site."""

    def cell(model: Measures, name: str) -> str:
        if not (found := model.found.get(name)):
            return "not measured"
        text = f"{found.share:.0%} of {found.groups:.0f} {found.where}"
        return text if name in (model.named or ()) else f"{text} (!)"

    rows = [["Found", *models], *([n, *(cell(m, n) for m in models.values())] for n in classes)]
    if any(model.overall is not None for model in models.values()):
        rows.append([MEAN, *(model.text("overall") for model in models.values())])
    return rows


def has_thresholds(summary: Mapping[str, Any]) -> bool:
    return bool(summary.get("target")) or summary.get("task") == "multi-label"


def legend(summary: Mapping[str, Any]) -> list[str]:
    """What the columns of `score_rows` mean."""
    lines = [
        "AUROC is how well a class's images are ranked above the rest: 0.5 by chance, 1 at best.",
        "Commonest class is the accuracy of always giving that answer.",
        f"{MEAN} averages the sites' figures, and adds up their test images.",
    ]
    if not has_thresholds(summary):
        lines.insert(0, "Balanced is the accuracy when every class counts the same.")
    if (normal := summary.get("normal")) is not None:
        lines += [f"Missed are findings called {normal}, and false alarms are the reverse."]
    if summary.get("task") == "multi-label":
        lines += ["Accuracy counts each known label of each image. The rest are means over labels."]
    if target := summary.get("target"):
        measure = "sensitivity" if target["sensitivity"] else "specificity"
        classes = listing(target["class"]) or "each label"
        lines += [f"Thresholds aim at a {measure} of {100 * target[measure]:g}% for {classes}."]
    if summary.get("unseen"):
        measure = "AUROC" if has_thresholds(summary) else "balanced accuracy"
        lines += [f"Unseen is the {measure} of a classifier from the other sites alone."]
    return lines


def threshold_rows(summary: Mapping[str, Any]) -> Rows:
    rows = [["Site", "class", "threshold", "set from", "sensitivity", "specificity"]]
    for name, site in summary["per_client"].items():
        for label, point in site.get("thresholds", {}).items():
            figures = ClassMeasures(**site["model"]["per_class"].get(label, {"images": 0}))
            threshold = "none" if point["threshold"] is None else f"{point['threshold']:.3g}"
            source = f"{point['cases']:.0f} {point['source']} cases"
            shown = site_label(name, summary["clients"])
            rows.append([shown, label, threshold, source, *map(figures.text, rows[0][-2:])])
    return rows if rows[1:] else []


def gain_rows(summary: Mapping[str, Any]) -> Rows:
    """A row for each site that was compared with training alone. Empty columns are left out."""
    is_balanced = all(gain.is_balanced for gain in gains(summary).values())
    measure = "balanced_accuracy" if is_balanced else "accuracy"
    rows = [["Site", measure.removesuffix("_accuracy"), "alone", "gain in points", "verdict"]]
    rows[0] += ["AUROC", "AUROC alone", "trust", "all sites' images", "the same alone"]
    for name, gain in gains(summary).items():
        site = summary["per_client"][name]
        both = (site["model"], site["alone"]["model"])
        trust = site["choices"].get("trust")
        row = [site_label(name, summary["clients"])]
        # With one class, balanced accuracy is the plain one.
        row += [percent(each[measure] or each["accuracy"]) for each in both]
        row += [str(gain), gain.verdict]
        row += [_area(each["auroc"]) if has_thresholds(summary) else "-" for each in both]
        row.append(f"{trust:.2g}" if isinstance(trust, float) else "-")
        rows.append([*row, *(percent(each["all_classes"]) for each in both)])
    return _filled(rows)


def class_rows(summary: Mapping[str, Any], in_full: bool = False) -> Rows:
    measures = {"sensitivity": "sensitivity", "specificity": "specificity"}
    is_multi_label = summary.get("task") == "multi-label"
    measures |= {"AUROC": "auroc"} if in_full or is_multi_label else {}
    measures |= {"average precision": "average_precision"} if in_full else {}
    rows = [["Class", "correct", *measures, "most often taken for"]]
    for name, row in summary["per_class"][MODEL].items():
        wrong = [f"{other} ({n})" for other, n in row["predicted_as"].items() if other != name]
        figures = map(ClassMeasures(**row).text, measures.values())
        rows.append([name, f"{row['correct']}/{row['images']}", *figures, (wrong or ["none"])[0]])
    return [row[:-1] for row in rows] if is_multi_label else rows


def _area(auroc: float | None) -> str:
    return "-" if auroc is None else f"{auroc:.3f}"


def _filled(rows: Rows, only: str | None = None) -> Rows:
    """Drop the empty columns, or `only` those of them with this title."""
    columns = zip(*rows, strict=True)
    filled = [c for c in columns if set(c[1:]) - {"-"} or only not in (None, c[0])]
    return [list(row) for row in zip(*filled, strict=True)]


def opening_sentences(summary: Mapping[str, Any], by_site: bool) -> list[str]:
    """Write a sentence for each site, or two about all clients if those are drawn by lot."""
    sites = {
        name: site
        for name, site in summary["per_client"].items()
        if site.get("model") and site["model"].get("named") is not None
    }
    if not sites:
        return []
    if not by_site or len(sites) > MOST_SENTENCES:
        return _about_all(summary, list(sites.values()))
    normal = summary.get("normal")
    classes = len(summary["classes"])
    return [
        site_sentence(
            site_label(name, summary["clients"]), Measures(**site["model"]), classes, normal
        )
        for name, site in sites.items()
    ]


def site_sentence(site: str, model: Measures, classes: int, normal: str | None) -> str:
    """Describe a site by its test images if they have every class, and else by all it measured."""
    named = len(model.named or ())
    share = "both" if classes == 2 else f"all {classes}"
    text = f"{site} is shown to name {share if named == classes else f'{named} of the {classes}'}"
    text += " classes"
    missed = model.missed
    false_alarms = model.false_alarms
    if model.overall is not None and model.classes_tested < classes:
        is_abroad = any(each.where == "elsewhere" for each in model.found.values())
        text += f", with a balanced accuracy of {model.text('overall')}"
        text += ", measured partly at other sites" if is_abroad else " on its held-out images"
        if normal in model.found:
            missed = model.found[normal].wrongly
            false_alarms = 1 - model.found[normal].share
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
    tested = model.estimate("balanced_accuracy")
    overall = model.estimate("overall")
    return bool(tested and overall and tested.groups < min(FEW_CASES, overall.groups / 2))


def _about_all(summary: Mapping[str, Any], sites: list[Mapping[str, Any]]) -> list[str]:
    classes = len(summary["classes"])
    model = summary["model"]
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
        text += f", and {percent(model['all_classes'])} on all clients' images"
    if alone := summary["alone"] and summary["alone"]["model"]:
        figures = (alone[key] for key in ("balanced_accuracy", "all_classes"))
        each = " and ".join(percent(figure) for figure in figures if figure is not None)
        text += f". Training alone, it would get {each}"
    return [*sentences, f"{text}."]


def round_detail(row: Mapping[str, Any], evaluated: Mapping[str, Any], by_rule: bool) -> str:
    """Write the end of a round's line.

    `row` is the round's line of metrics; `evaluated` holds the scores of the round before.
    """
    train = row["train"]
    detail = ""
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
            legends.append(GAIN_LEGEND)
        lines += _if_short(class_rows(summary), "Each class's results")
    if thresholds := threshold_rows(summary):
        lines += _if_short(thresholds, "The thresholds")
    return lines + legends


def closing_table(summary: Mapping[str, Any], settings: Settings, progress: Progress) -> list[str]:
    """Write the results that end a run.

    Sites and classes get a row each where they are real ones.
    """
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
    """Return those of a method's own findings that are a word or a number."""
    findings = summary.get("findings", {}).items()
    return {k.replace("_", " "): str(v) for k, v in findings if isinstance(v, str | int | float)}


def _if_short(rows: Sequence[Sequence[str]], what: str) -> list[str]:
    return [*(table(rows) if len(rows) <= LONGEST_TABLE else [f"{what} are in summary.json."]), ""]
