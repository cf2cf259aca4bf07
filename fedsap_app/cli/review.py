import csv
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsap_app.cli.arguments import ModelFolder, Trust
from fedsap_app.common.names import csv_text, escaped, printable


def review(
    model: ModelFolder,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with the pictures instead.")
    ] = None,
    trust: Trust = None,
) -> None:
    """Rank a site's labels by how likely they are wrong. Writes CSV to standard output."""
    from fedsap_app.inference.stored_model import StoredModel
    from fedsap_app.upkeep import review_page
    from fedsap_app.upkeep.review import site_of, suspects

    if html:
        review_page.check_target(html)
    site = site_of(StoredModel(model, trust=trust))
    found = suspects(site)
    if html:
        for note in review_page.write_page(site, found, html):
            print(printable(f"Warning: {note}"), file=sys.stderr)
        print(printable(f"Wrote {html}. It holds the site's images, so keep it as private."))
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(["path", "label", "suggested", "score"])
        for each in found:
            texts = (csv_text(escaped(text)) for text in (each.path, each.label, each.suggested))
            writer.writerow([*texts, f"{each.doubt:.3f}"])
    doubted = sum(each.suggested != each.label for each in found)
    print(f"For {doubted} of {len(found)} labels, another looks likelier.", file=sys.stderr)
