"""A secure sum: asking until all who were asked have replied, and then opening the seals.

Until then a site can be left out at no risk, since an attempt that is never opened shows nothing.
Afterwards the sites join no other total of the same uploads.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Message, MessageType
from pydantic import BaseModel

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.events import say
from fedsap_app.common.files import RESTORE, read_stored, write_atomically
from fedsap_app.federation.messages import (
    OPEN,
    Opening,
    Outcome,
    SealKey,
    pack,
    ping,
    read_body,
    unpack,
)
from fedsap_app.federation.server.membership import removed_names
from fedsap_app.federation.server.quorum import SITE_DEADLINE, Exchange, Quorum, Traffic
from fedsap_app.federation.server.strategy import request_of

FRESH_SECONDS = 10.0  # After a longer exchange, a site that replied early may have gone since.


ROLL_CALL_SECONDS = 30.0


class OpenSum(BaseModel):
    """Stored before a total can be read, so that a resume asks the same sites again."""

    experiment: str
    round: int
    sites: list[str]
    counts_scores: bool = False


@dataclass
class SecureSum:
    quorum: Quorum
    server_round: int
    counts_scores: bool = False  # Otherwise it is the sum of the round's uploads.

    def __post_init__(self) -> None:
        self.strategy, self.grid = self.quorum.strategy, self.quorum.grid
        self.dispatcher, self.nodes = self.strategy.dispatcher, self.strategy.dispatcher.nodes

    def run(self, names: list[str], attempt: Callable[[], Traffic]) -> Traffic:
        """Get the uploads of one secure sum.

        When a site drops out of an `attempt`, the rest are asked again, with fresh masks.
        """
        dispatcher = self.dispatcher
        bound = self._bound_sites()
        if gone := sorted(bound - self.nodes.keys()):
            raise self._cannot_leave_out(dict.fromkeys(gone, "it is offline"))
        cohort = bound or set(names)
        dispatcher.seal_keys = []
        dispatcher.bound = bound
        dispatcher.absent = set() if bound else self._absent_from(cohort)
        sent: Counter[str] = Counter()
        left_out: dict[str, str] = {}
        while True:
            started = time.monotonic()
            asked = cohort - dispatcher.absent
            is_sealed = dispatcher.seals_uploads and len(asked) > 1
            if len(asked) > 1 and not (is_sealed or self.strategy.progress.is_simulated):
                self._bind(asked)
            traffic = attempt()
            sent.update(traffic.sent)
            left_out = traffic.left_out | left_out
            dropped = asked & set(traffic.left_out)
            is_stale = time.monotonic() - started > FRESH_SECONDS
            if is_sealed and is_stale and not (dropped or bound):
                dropped = self._silent(asked)
                left_out |= dict.fromkeys(dropped, "it went offline")
            if not dropped:
                break
            say(f"Asking again without {listing(sorted(dropped))}, with fresh masks.")
            dispatcher.absent |= dropped
        if is_sealed:
            self._bind(asked)
            dispatcher.seal_keys = self._open(traffic.replies)
        dispatcher.absent = set()
        dispatcher.bound = set()
        return Traffic(traffic.replies, left_out, dict(sent))

    def _absent_from(self, cohort: set[str]) -> set[str]:
        """The sites to leave out at once. Those that the sum cannot do without are waited for."""
        online = set(self.grid.get_node_ids())
        offline = {name for name in cohort if self.nodes.get(name) not in online}
        needed = max(2, self.strategy.settings.replies_needed(len(cohort)))
        return offline if len(cohort - offline) >= needed else cohort - set(self.nodes)

    def _record(self, sites: list[str]) -> OpenSum:
        return OpenSum(
            experiment=self.strategy.progress.experiment,
            round=self.server_round,
            sites=sites,
            counts_scores=self.counts_scores,
        )

    def _bound_sites(self) -> set[str]:
        """The sites that this sum has to have, if an earlier attempt got that far."""
        if not (path := self.strategy.folder.open_sum).exists():
            return set()
        stored = read_stored(path, OpenSum, RESTORE)
        return set(stored.sites) if stored == self._record(stored.sites) else set()

    def _bind(self, sites: set[str]) -> None:
        record = self._record(sorted(sites))
        write_atomically(self.strategy.folder.open_sum, record.model_dump_json())

    def _silent(self, sites: set[str]) -> set[str]:
        """The sites that have gone since they replied, while a slower one was waited for."""
        names = {self.nodes[name]: name for name in sites}
        exchange = Exchange(self.grid, [ping(node) for node in names], lambda *_: None)
        exchange.run(ROLL_CALL_SECONDS, lambda _: True)
        return {names[node] for node in exchange.failures}

    def _open(self, replies: list[Message]) -> list[bytes]:
        """Ask every site for the key of its seal."""
        messages = []
        kind = f"{MessageType.QUERY}.{OPEN}"
        for reply in replies:
            if seal := unpack(reply, Outcome).seal:
                opening = pack(Opening(**dict(request_of(self.strategy)), seal=seal))
                node = reply.metadata.src_node_id
                messages.append(Message(opening, node, kind, group_id=str(self.server_round)))

        def is_enough(answered: set[int]) -> bool:
            if len(answered) < len(messages):
                self.quorum.stop_if_sites_changed()
            return len(answered) == len(messages)

        exchange = Exchange(self.grid, messages, lambda _, reply: read_body(reply, SealKey).key)
        exchange.run(self.strategy.settings.deadline or SITE_DEADLINE, is_enough)
        if failed := {n: i for n, i in self.nodes.items() if i in exchange.failures}:
            raise self._cannot_leave_out({n: str(exchange.failures[i]) for n, i in failed.items()})
        return list(map(bytes.fromhex, exchange.results.values()))

    def _cannot_leave_out(self, missing: dict[str, str]) -> RunError:
        name, why = next(iter(missing.items()))
        remedy = f"If that site cannot return, start a new run.\n{self.quorum.how_to_resume}"
        if name in removed_names():
            why = "it was removed"
            remedy = "Start a new run."
        return RunError(
            f"Round {self.server_round}'s secure sum needs {listing(missing)}: the others have "
            f"opened it, and a second sum would give a site's upload away. For {name}, "
            f"{why.rstrip('.')}. {remedy}"
        )
