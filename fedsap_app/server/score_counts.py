"""Adding up the sites' counts of held-out results, for thresholds and for what each can name."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Message

from fedsap_app.common.errors import RunError, listing
from fedsap_app.common.tensors import Tensors
from fedsap_app.data.sources.catalogue import aimed_classes
from fedsap_app.evaluation.naming import no_calls
from fedsap_app.evaluation.operating import no_counts
from fedsap_app.geometry.pooled import Pooled
from fedsap_app.privacy.totals import Totals
from fedsap_app.protocol.checks import LARGEST_VALUE, Rejected, read_body, read_upload
from fedsap_app.protocol.messages import CALL_COUNTS, SCORE_COUNTS, Outcome
from fedsap_app.server.strategy import BaseStrategy


@dataclass
class ScoreCounts:
    strategy: BaseStrategy
    uploads: dict[int, Tensors] = field(default_factory=dict)

    @property
    def totals(self) -> Totals:
        settings, classes = self.strategy.settings, self.strategy.progress.classes
        aimed = aimed_classes(settings.target, settings.data, classes)
        upload = {SCORE_COUNTS: no_counts(len(aimed)), CALL_COUNTS: no_calls(len(classes))}
        return Totals(settings.privacy, upload, lambda _: Pooled.SUM, list(classes))

    def check_reply(self, node: int, reply: Message) -> Message:
        is_masked = bool(self.strategy.settings.privacy.secure_sum)
        if bool(read_body(reply, Outcome).seal) != (is_masked and self.strategy.seals_uploads):
            raise Rejected("its seal is not what was asked for")
        self.uploads[node] = read_upload(reply, self.totals.template())
        if not is_masked and any((each < 0).any() for each in self.uploads[node].values()):
            raise Rejected("its counts of scores are negative")
        return reply

    def total(self, replies: Iterable[Message]) -> Tensors:
        nodes = {reply.metadata.src_node_id for reply in replies}
        uploads = {
            n: self.uploads[node] for n, node in self.strategy.nodes.items() if node in nodes
        }
        uploads = dict(sorted(uploads.items()))
        seal_keys = self.strategy.conditions.seal_keys or ()
        counts = self.totals.combine({}, uploads, seal_keys)[0]
        if any((each < 0).any() or each.sum() > LARGEST_VALUE for each in counts.values()):
            raise RunError(
                f"The counts of scores from {listing(uploads)} are implausible. Look at each "
                "site's log, then resume."
            )
        return {name: each.round(decimals=6) for name, each in counts.items()}
