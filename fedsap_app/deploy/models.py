"""Showing a site's owner its models, and changing the one in use."""

from pathlib import Path

from fedsap_app.common.errors import InputError
from fedsap_app.common.names import printable
from fedsap_app.common.tables import table
from fedsap_app.deploy.layout import read_site, started_with
from fedsap_app.inference.folder import CARD, check_files, nameable_classes, read_card
from fedsap_app.inference.shelf import LATEST, Shelf


def choose_model(
    folder: Path, changes: dict[str, str], promote: int | None, roll_back: bool
) -> list[str]:
    """Returns the list as it is afterwards."""
    state = read_site(folder, started_with(folder) | changes).paths(folder)[1]
    if not state.is_dir():
        raise InputError(f"There is no {state}, so no model yet. If it is elsewhere, add --state.")
    with Shelf.opened(state) as shelf:
        if promote is not None:
            if (shelf.folder(promote) / CARD).exists():
                check_files(shelf.folder(promote), read_card(shelf.folder(promote)))
            shelf.promote(promote)
        elif roll_back:
            shelf.roll_back()
        return _lines(shelf) if shelf.models else ["This site has no model yet."]


def _lines(shelf: Shelf) -> list[str]:
    """Each model has its own test images, so only the comparisons set two side by side."""
    rows, in_use = (
        [["Model", "finished (UTC)", "run", "rounds", "classes"]],
        shelf.in_use,
    )
    for model in shelf.models:
        try:
            card = read_card(shelf.folder(model.number))
            facts = [str(card.round), str(len(nameable_classes(shelf.folder(model.number))))]
        except InputError:
            facts = ["-"] * 2
        number = f"{model.number}{' (in use)' * (model == in_use)}"
        rows.append([number, f"{model.time:%F %H:%M}", model.experiment, *facts])
    notes = [f"Model {m.number}: {m.comparison}" for m in shelf.models if m.comparison]
    notes.append(
        f"The one in use is {shelf.state / LATEST}. `fedsap deploy status` has its scores."
    )
    return [*table(rows), "", *map(printable, notes)]
