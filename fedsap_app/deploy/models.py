"""Showing a site's owner its models, and changing the one in use."""

from pathlib import Path

from fedsap_app.classifier.folder import CARD, check_files, nameable_classes, read_card
from fedsap_app.classifier.history import LATEST, ModelHistory
from fedsap_app.common.errors import InputError
from fedsap_app.common.names import printable
from fedsap_app.common.tables import table
from fedsap_app.deploy.layout import read_site, started_with


def choose_model(
    folder: Path, changes: dict[str, str], promote: int | None, roll_back: bool
) -> list[str]:
    """Returns the list as it is afterwards."""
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
        return _lines(history) if history.models else ["This site has no model yet."]


def _lines(history: ModelHistory) -> list[str]:
    """Each model has its own test images, so only the comparisons set two side by side."""
    rows, in_use = (
        [["Model", "finished (UTC)", "run", "rounds", "classes"]],
        history.in_use,
    )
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
