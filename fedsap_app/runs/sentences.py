"""A run's result in plain sentences, with which the terminal and the report open."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from fedsap_app.common.names import site_label
from fedsap_app.common.tables import percent
from fedsap_app.evaluation.measures import Measures

MOST_SENTENCES, FEW_CASES = 32, 100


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
