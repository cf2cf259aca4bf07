"""A round with a secure sum: asking until all who were asked have replied, then opening seals.

Until then a site can be left out at no risk, since an attempt that is never opened shows nothing.
Afterwards the sites join no other total of the same uploads.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.files import write_atomically
from fedsap_app.common.stored import RESTORE, read_stored
from fedsap_app.protocol.checks import read_body
from fedsap_app.protocol.events import say
from fedsap_app.protocol.messages import OPEN, PING, Opening, Outcome, SealKey, pack, unpack
from fedsap_app.runs.mode import DEPLOYMENT
from fedsap_app.server.conditions import Conditions
from fedsap_app.server.exchange import Exchange, Traffic
from fedsap_app.server.names import removed_names
from fedsap_app.server.strategy import BaseStrategy

FRESH_SECONDS = 10.0  # After a longer exchange, a site that replied early may have gone since.
ROLL_CALL_SECONDS = 30.0


class OpenSum(BaseModel):
    """Stored before a total can be read, so that a resume asks the same sites again."""

    experiment: str
    round: int
    sites: list[str]
    counts_scores: bool = False


@dataclass(frozen=True)
class SecureRound:
    strategy: BaseStrategy
    conditions: Conditions
    grid: Grid
    server_round: int
    how_to_resume: str
    counting: list[str] | None = None  # The sites to ask, if the sum is of their counts of scores.

    def run(self, attempt: Callable[[], Traffic], while_waiting: Callable[[], None]) -> Traffic:
        """When a site drops out of an `attempt`, the rest are asked again, with fresh masks."""
        strategy, conditions, bound = self.strategy, self.conditions, self._bound_sites()
        if gone := sorted((bound or set()) - strategy.nodes.keys()):
            raise self._cannot_leave_out(dict.fromkeys(gone, "it is offline"))
        cohort = bound or set(self.counting or strategy.cohort(self.server_round))
        conditions.seal_keys, conditions.bound = [], bound
        conditions.absent = set() if bound else self._absent_from(cohort)
        sent: Counter[str] = Counter()
        left_out: dict[str, str] = {}
        while True:
            started, asked = time.monotonic(), cohort - conditions.absent
            is_sealed = strategy.seals_uploads and len(asked) > 1
            if len(asked) > 1 and not (is_sealed or strategy.progress.mode.fixed_clients):
                self._bind(asked)
            traffic = attempt()
            sent.update(traffic.sent)
            left_out = traffic.left_out | left_out
            dropped = asked & set(traffic.left_out)
            if is_sealed and not (dropped or bound) and time.monotonic() - started > FRESH_SECONDS:
                dropped = self._silent(asked)
                left_out |= dict.fromkeys(dropped, "it went offline")
            if not dropped:
                break
            say(f"Asking again without {listing(sorted(dropped))}, with fresh masks.")
            conditions.absent |= dropped
        if is_sealed:
            self._bind(asked)
            conditions.seal_keys = self._open(traffic.replies, while_waiting)
        conditions.absent, conditions.bound = set(), None
        return Traffic(traffic.replies, left_out, dict(sent))

    def _absent_from(self, cohort: set[str]) -> set[str]:
        """Sites that the round cannot do without are waited for."""
        strategy, online = self.strategy, set(self.grid.get_node_ids())
        offline = {name for name in cohort if strategy.nodes.get(name) not in online}
        is_enough = len(cohort - offline) >= max(2, strategy.settings.replies_needed(len(cohort)))
        return offline if is_enough else cohort - set(strategy.nodes)

    def _bound_sites(self) -> set[str] | None:
        """Those that this round has to be summed with, if an earlier attempt got that far."""
        if not (path := self.strategy.folder.open_sum).exists():
            return None
        stored = read_stored(path, OpenSum, RESTORE)
        here = self.strategy.progress.experiment, self.server_round, bool(self.counting)
        is_here = (stored.experiment, stored.round, stored.counts_scores) == here
        return set(stored.sites) if is_here else None

    def _bind(self, sites: set[str]) -> None:
        experiment = self.strategy.progress.experiment
        stored = OpenSum(
            experiment=experiment,
            round=self.server_round,
            sites=sorted(sites),
            counts_scores=bool(self.counting),
        )
        write_atomically(self.strategy.folder.open_sum, stored.model_dump_json())

    def _silent(self, sites: set[str]) -> set[str]:
        """Those that have gone since they replied, while a slower one was waited for."""
        nodes = {self.strategy.nodes[name]: name for name in sites}
        pings = {node: Message(RecordDict(), node, f"{MessageType.QUERY}.{PING}") for node in nodes}
        exchange = Exchange(self.grid, pings, lambda *_: None)
        exchange.run(ROLL_CALL_SECONDS, lambda _: True, DEPLOYMENT.poll_seconds)
        return {nodes[node] for node in exchange.failures}

    def _open(self, replies: list[Message], while_waiting: Callable[[], None]) -> list[bytes]:
        strategy, messages = self.strategy, {}
        for reply in replies:
            if seal := unpack(reply, Outcome).seal:
                node, opening = (
                    reply.metadata.src_node_id,
                    Opening(**dict(strategy.request()), seal=seal),
                )
                kind = f"{MessageType.QUERY}.{OPEN}"
                messages[node] = Message(pack(opening), node, kind, group_id=str(self.server_round))

        def is_enough(answered: set[int]) -> bool:
            if answered != set(messages):
                while_waiting()
            return answered == set(messages)

        exchange = Exchange(self.grid, messages, lambda _, reply: read_body(reply, SealKey).key)
        deadline = strategy.settings.deadline or DEPLOYMENT.deadline
        exchange.run(deadline, is_enough, DEPLOYMENT.poll_seconds)
        if failed := {n: i for n, i in strategy.nodes.items() if i in exchange.failures}:
            raise self._cannot_leave_out({n: str(exchange.failures[i]) for n, i in failed.items()})
        return list(map(bytes.fromhex, exchange.results.values()))

    def _cannot_leave_out(self, missing: dict[str, str]) -> RunError:
        name, why = next(iter(missing.items()))
        remedy = f"If that site cannot return, start a new run.\n{self.how_to_resume}"
        if name in removed_names():
            why, remedy = "it was removed", "Start a new run."
        return RunError(
            f"Round {self.server_round}'s secure sum needs {listing(missing)}: the others have "
            f"opened it, and a second sum would give a site's upload away. For {name}, "
            f"{why.rstrip('.')}. {remedy}"
        )
