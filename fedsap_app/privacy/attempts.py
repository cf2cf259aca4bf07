"""A site's record of the secure sums that it joined in one run.

Two totals that differ by one site give that site's upload. So an upload may be sealed for any
number of attempts, but the server can read it in a total with one set of sites only.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from fedsap_app.common.errors import PublicError, RunError, listing
from fedsap_app.common.files import write_atomically
from fedsap_app.common.stored import RESTORE, read_stored

Sites = dict[str, int]  # With each one's divisor of the noise, which is 0 without noise.


@dataclass(frozen=True)
class Attempts:
    state: Path

    def note(self, context: str, upload: str, sites: Sites) -> None:
        """`upload` is the same text whenever what is masked would be the same."""
        joined = self._read("joined.json")
        if context in joined:
            raise RunError("it was asked to use old masks again.")
        write_atomically(
            self.state / "joined.json", json.dumps(joined | {context: (upload, sites)})
        )

    def open(self, context: str) -> None:
        """Call it before anything leaves that lets the server read this attempt's total."""
        joined, opened = self._read("joined.json"), self._read("opened.json")
        if context not in joined:
            raise PublicError("it was asked to open a sum that it did not join.")
        upload, sites = joined[context]
        for earlier in (theirs for same, theirs in opened.values() if same == upload):
            has_whole_noise = {*sites.values(), *earlier.values()} == {1}
            if earlier != sites and not has_whole_noise:
                raise PublicError(
                    f"its upload is already in a total of {listing(earlier)}, and a second one "
                    "would give away the difference. Resume with those sites, or start a new run."
                )
        write_atomically(
            self.state / "opened.json", json.dumps(opened | {context: (upload, sites)})
        )

    def _read(self, name: str) -> dict[str, tuple[str, Sites]]:
        path = self.state / name
        return read_stored(path, dict[str, tuple[str, Sites]], RESTORE) if path.exists() else {}
