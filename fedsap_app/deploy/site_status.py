"""What a site's owner is shown: what the site is doing, and its models."""

import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.classifier.folder import CARD, check_files, nameable_classes, read_card
from fedsap_app.classifier.history import LATEST, ModelHistory
from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import percent, printable, table
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import SILENT_SECONDS, Activity
from fedsap_app.deploy.checks import check_link
from fedsap_app.deploy.layout import read_site, started_with
from fedsap_app.results.measures import Scores
from fedsap_app.results.warnings import site_warnings


class ModelInUse(BaseModel):
    number: int
    path: str
    run: str
    finished: datetime
    scores: Scores | None = None  # None for an encoder without a classifier.
    warnings: list[str] = []


class SiteStatus(BaseModel):
    site: str
    is_running: bool
    server: str
    faults: list[str]  # Of the connection, each with its remedy.
    activity: Activity | None
    model: ModelInUse | None

    def lines(self) -> Iterator[str]:
        state = "running" if self.is_running else "stopped. Run its start.sh."
        rows = [("Site", f"{self.site} is {state}")]
        rows += [
            ("Server", fault)
            for fault in self.faults or [f"{self.server} answers, and knows this site"]
        ]
        if now := self.activity:
            rows.append(("Run", f"{now.run} ({now.method})"))
            rows.append(
                ("Step", f"{now} (as of {datetime.fromtimestamp(now.time).astimezone():%F %T})")
            )
        else:
            rows.append(("Run", "none yet"))
        rows += _about(self.model) if self.model else [("Model", "none yet")]
        return (printable(f"{title:13}{text}") for title, text in rows)


def _about(model: ModelInUse) -> Iterator[tuple[str, str]]:
    yield "Model", f"number {model.number}, of {model.finished:%F}, in {model.path}"
    scores = model.scores
    tested = scores.model if scores else None
    if tested and tested.named:
        yield "Finds", listing(tested.named, 50)
    if scores and tested and tested.test_images:
        commonest = f"; the commonest class gives {percent(tested.baseline)}"
        yield (
            "Accuracy",
            f"{tested.text('accuracy')} on {tested.test_images} test images{commonest}",
        )
        for title, measure in (
            ("Balanced", "balanced_accuracy"),
            ("Missed", "missed"),
            ("False alarms", "false_alarms"),
            ("Sensitivity", "sensitivity"),
            ("Specificity", "specificity"),
            ("AUROC", "auroc"),
        ):
            if getattr(tested, measure) is not None:
                yield title, tested.text(measure)
        if scores.gain:
            yield "Gain", f"{scores.gain} points over training alone"
    yield from (("Warning", text) for text in model.warnings)


def read_site_status(folder: Path, changes: dict[str, str]) -> SiteStatus:
    site = layout.read_site(folder, layout.started_with(folder) | changes)
    heartbeat = folder / layout.HEARTBEAT
    activity = Activity.read(folder)
    is_running = heartbeat.exists() and time.time() - heartbeat.stat().st_mtime < SILENT_SECONDS
    activity.is_working &= is_running
    return SiteStatus(
        site=site.site,
        is_running=is_running,
        server=site.server,
        faults=[f"{f.text} {f.remedy}" for f in check_link(folder, site, False) if f.remedy],
        activity=activity if activity.run else None,
        model=_in_use(site.paths(folder)[1], site.site),
    )


def _in_use(state: Path, site: str) -> ModelInUse | None:
    if not (state / LATEST).exists():
        return None
    with ModelHistory.opened(state) as history:
        if not (used := history.in_use):
            return None
    model = ModelInUse(
        number=used.number, path=str(state / LATEST), run=used.experiment, finished=used.time
    )
    if (state / LATEST / CARD).exists():
        card = read_card(state / LATEST)
        model.scores = card.scores
        model.warnings = [
            problem.text for problem in site_warnings(site, card.scores, card.classes)
        ]
    return model


def choose_model(
    folder: Path, changes: dict[str, str], promote: int | None, roll_back: bool
) -> list[str]:
    """Put a model in use if asked to, and return the list of models as it is afterwards."""
    state = read_site(folder, started_with(folder) | changes).paths(folder)[1]
    if not state.is_dir():
        raise InputError(f"There is no {state}, so no model yet. If it is elsewhere, add --state.")
    with ModelHistory.opened(state) as history:
        if promote is not None:
            if (history.folder(promote) / CARD).exists():
                check_files(history.folder(promote), read_card(history.folder(promote)))
            history.promote(promote)
        elif roll_back:
            history.roll_back()
        return _model_lines(history) if history.models else ["This site has no model yet."]


def _model_lines(history: ModelHistory) -> list[str]:
    """List the models.

    Each model has its own test images, so only the comparisons set two side by side.
    """
    rows = [["Model", "finished (UTC)", "run", "rounds", "classes"]]
    in_use = history.in_use
    for model in history.models:
        try:
            card = read_card(history.folder(model.number))
            facts = [str(card.round), str(len(nameable_classes(history.folder(model.number))))]
        except InputError:
            facts = ["-"] * 2
        number = f"{model.number} (in use)" if model == in_use else str(model.number)
        rows.append([number, f"{model.time:%F %H:%M}", model.experiment, *facts])
    notes = [f"Model {m.number}: {m.comparison}" for m in history.models if m.comparison]
    notes.append(
        f"The one in use is {history.state / LATEST}. `fedsap deploy status` has its scores."
    )
    return [*table(rows), "", *map(printable, notes)]
