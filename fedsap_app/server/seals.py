"""The second half of a secure sum on real sites: once every upload is here, opening the seals.

Until then a site can be left out at no risk, since an attempt that is never opened shows nothing.
Afterwards the sites join no other total of the same uploads.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid
from pydantic import BaseModel

from fedsap_app.common.files import write_atomically
from fedsap_app.common.stored import RESTORE, read_stored
from fedsap_app.protocol.checks import Rejected, read_body
from fedsap_app.protocol.messages import OPEN, PING, Opening, Outcome, SealKey, pack, unpack
from fedsap_app.runs.venue import DEPLOYMENT
from fedsap_app.server.exchange import Exchange
from fedsap_app.server.strategy import BaseStrategy

ROLL_CALL_SECONDS = 30.0


class OpenSum(BaseModel):
    """Stored before a total can be read, so that a resume asks the same sites again."""

    experiment: str
    round: int
    sites: list[str]


@dataclass(frozen=True)
class Seals:
    strategy: BaseStrategy
    grid: Grid
    server_round: int

    def bound_sites(self) -> set[str] | None:
        """Those that this round has to be summed with, if an earlier attempt got that far."""
        if not (path := self.strategy.folder.open_sum).exists():
            return None
        stored = read_stored(path, OpenSum, RESTORE)
        here = self.strategy.progress.experiment, self.server_round
        return set(stored.sites) if (stored.experiment, stored.round) == here else None

    def bind(self, sites: set[str]) -> None:
        experiment = self.strategy.progress.experiment
        stored = OpenSum(experiment=experiment, round=self.server_round, sites=sorted(sites))
        write_atomically(self.strategy.folder.open_sum, stored.model_dump_json())

    def silent(self, sites: set[str]) -> set[str]:
        """Those that have gone since they replied, while a slower one was waited for."""
        nodes = {self.strategy.nodes[name]: name for name in sites}
        pings = {node: Message(RecordDict(), node, f"{MessageType.QUERY}.{PING}") for node in nodes}
        exchange = Exchange(self.grid, pings, lambda *_: None)
        exchange.run(ROLL_CALL_SECONDS, lambda _: True, DEPLOYMENT.poll_seconds)
        return {nodes[node] for node in exchange.failures}

    def open(
        self, replies: list[Message], while_waiting: Callable[[], None]
    ) -> tuple[list[bytes], Mapping[str, Rejected]]:
        """The keys, and why each site that gave none did not."""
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
        failures = {
            n: exchange.failures[i] for n, i in strategy.nodes.items() if i in exchange.failures
        }
        return list(map(bytes.fromhex, exchange.results.values())), failures
