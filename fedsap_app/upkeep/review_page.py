"""The page on which a site's owner goes through doubtful labels, and saves corrections."""

import base64
import io
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import Environment
from PIL import Image

from fedsap_app.common.errors import InputError
from fedsap_app.common.files import write_secret
from fedsap_app.common.names import escaped
from fedsap_app.data.table import file_and_frame
from fedsap_app.upkeep.review import Suspect
from fedsap_app.upkeep.review_template import TEMPLATE
from fedsap_app.upkeep.site_images import SiteImages, nearest

MOST_CASES, NEIGHBOURS, SIDE = 2000, 3, 160
START = '<!doctype html>\n<html lang="en" data-made-by="fedsap review">'


def check_target(path: Path) -> None:
    with suppress(OSError), path.open("rb") as earlier:
        if earlier.read(len(START)) == START.encode():
            return
    if path.exists():
        raise InputError(f"{path} exists, and is no earlier review. Choose another name.")


def write_page(site: SiteImages, suspects: Sequence[Suspect], path: Path) -> list[str]:
    """Only its owner can read the page, which holds the site's pictures. Returns any warnings."""
    images, model, listed = site.images, site.model, suspects[:MOST_CASES]
    labels = {row: each.label for each in suspects for row in each.rows}
    rows, groups = torch.tensor(list(labels)), torch.tensor(images.groups)
    features, place = site.outputs(list(labels)).features, {row: n for n, row in enumerate(labels)}
    marks = model.task.marks(site.targets(), len(model.card.classes))
    cases: list[dict[str, Any]] = []
    for each in listed:
        own = each.rows[0]
        is_kin = groups[rows] == groups[own]
        like = nearest(features[place[own], None], features, NEIGHBOURS, is_kin[None])[0]
        files = {
            file_and_frame(images.refs[row])[0]: escaped(str(images.origins[row]))
            for row in each.rows
        }
        known = (marks[list(each.rows)] >= 0).any(0).nonzero().flatten().tolist()
        facts = {
            "row": own,
            "like": rows[like[~is_kin[like]]].tolist(),
            "files": files,
            "known": known,
        }
        cases.append(vars(each) | facts | {"path": escaped(each.path)})
    shown = {row for case in cases for row in (case["row"], *case["like"])}
    content: dict[str, Any] = {
        "classes": model.card.classes,
        "several": not model.task.is_exclusive,
        "canSave": not images.store,
        "cases": cases,
        "pictures": {
            row: {
                "src": _thumbnail(site, row),
                "label": labels[row],
                "path": escaped(site.name(row)),
            }
            for row in sorted(shown)
        },
    }
    gone = [site.name(row) for row, each in content["pictures"].items() if not each["src"]]
    notes = []
    if gone:
        notes.append(
            f"{len(gone)} of the page's {len(shown)} pictures are missing, since their files have "
            f"moved or changed, such as {escaped(gone[0])}. Put them back to see them."
        )
    page = Environment(autoescape=True).from_string(TEMPLATE)
    text = page.render(
        site=model.card.site,
        content=content,
        total=len(suspects),
        notes=notes,
        nonce=secrets.token_hex(8),
    )
    write_secret(path, (START + text).encode())
    return notes


def _thumbnail(site: SiteImages, row: int) -> str:
    if (pixels := site.pixels(row, (SIDE, SIDE, 3))) is None:
        return ""
    Image.fromarray(np.asarray(pixels)).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
