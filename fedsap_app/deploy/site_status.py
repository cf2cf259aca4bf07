"""What a site is doing, and which model it uses, for its owner."""

import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from fedsap_app.classifier.folder import CARD, read_card
from fedsap_app.classifier.history import LATEST, ModelHistory
from fedsap_app.common.names import printable
from fedsap_app.common.tables import percent
from fedsap_app.deploy import layout
from fedsap_app.deploy.activity import SILENT_SECONDS, Activity
from fedsap_app.deploy.site_checks import check_link
from fedsap_app.results.scores import Scores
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
    if (scores := model.scores) and (tested := scores.model) and tested.test_images:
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
    heartbeat, activity = folder / layout.HEARTBEAT, Activity.read(folder)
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
