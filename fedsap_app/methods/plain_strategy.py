"""FedSAP as a plain Flower Strategy, for a ClientApp with its own model and data."""

from collections.abc import Iterable
from logging import WARNING, getLogger
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from fedsap_app.federation.messages import Rejected, arrays_of, check_values, to_record, to_tensors
from fedsap_app.prototypes.bank import Bank, Report, pool, report_of
from fedsap_app.prototypes.curriculum import Curriculum, usual_span


class FedSAPStrategy(FedAvg):
    """Keeps the bank of class prototypes, and raises the weight of alignment over the rounds.

    Clients receive `arrays` with `prototypes` [num_classes, dim] and the mask `present`, and
    `config` with `server-round`, `alignment` and `separation`. They reply with `arrays` that hold
    their class means as `prototypes` and their class `counts`, and `metrics` with `num-examples`.

    `alignment` is reached by a `ramp` over the rounds of `span`, by default from a fifth of the run
    to its end. `bank` and `trim` say how prototypes are pooled, as in `pool`. Other arguments, such
    as `fraction_train`, are those of Flower's `FedAvg`. Raises `ValueError` for a bad one.

        fedsap = FedSAPStrategy(num_classes=10, dim=32, fraction_train=0.5)
        fedproto = FedSAPStrategy(num_classes=10, dim=32, ramp="constant", separation=0)
        fedsap.start(grid, fedsap.initial_arrays(), num_rounds=20)
    """

    def __init__(
        self,
        num_classes: int,
        dim: int,
        *,
        alignment: float = 1.0,
        separation: float = 0.1,
        ramp: str = "linear",
        span: tuple[int, int] | None = None,
        bank: str = "mean",
        trim: float = 0.2,
        **sampling: Any,
    ) -> None:
        super().__init__(**sampling)
        self.curriculum = Curriculum(alignment, separation, ramp)
        self.span = self._given_span = span
        self.pooling = bank, trim
        self.bank = pool([(torch.zeros(0).long(), torch.zeros(0, dim))], num_classes, bank, trim)
        # Each node's latest, so that a class stays while its holders sit rounds out.
        self.reports: dict[int, Report] = {}

    def initial_arrays(self) -> ArrayRecord:
        """The empty bank."""
        return to_record(Bank.empty(*self.bank.prototypes.shape).tensors())

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *more: Any, **named: Any
    ) -> Result:
        self.span = self._given_span or usual_span(num_rounds)
        self.reports = {}
        return super().start(grid, initial_arrays, num_rounds, *more, **named)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.bank = Bank.read(to_tensors(arrays))
        config = self._with_weights(config, server_round)
        return super().configure_train(server_round, arrays, config, grid)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = self._with_weights(config, server_round)
        return super().configure_evaluate(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """A reply that is an error, or has no usable prototypes, is logged and left out."""
        usable = []
        for reply in replies:
            node = reply.metadata.src_node_id
            try:
                self.reports[node] = self._report_in(reply)
                usable.append(reply.content)
            except Rejected as why:
                getLogger("flwr").log(WARNING, "Left node %s out: %s", node, why)
        if not usable:
            return None, None
        reports = [self.reports[node] for node in sorted(self.reports)]
        pooled = pool(reports, len(self.bank.present), *self.pooling)
        prototypes = pooled.prototypes.where(pooled.present[:, None], self.bank.prototypes)
        self.bank = Bank(prototypes, pooled.present | self.bank.present)
        metrics = self.train_metrics_aggr_fn(usable, self.weighted_by_key)
        return to_record(self.bank.tensors()), metrics

    def _with_weights(self, config: ConfigRecord, server_round: int) -> ConfigRecord:
        if self.span is None and self.curriculum.shape != "constant":
            raise ValueError("Only start() learns the number of rounds. Give span=(first, last).")
        weights = self.curriculum.weights(server_round, *(self.span or (0, 0)))
        return ConfigRecord({**config, **weights})

    def _report_in(self, reply: Message) -> Report:
        if reply.has_error():
            raise Rejected(reply.error.reason or "it failed")
        sent = to_tensors(arrays_of(reply))
        wanted = self.bank.prototypes.shape
        shapes = {name: tensor.shape for name, tensor in sent.items()}
        if shapes != {"prototypes": wanted, "counts": wanted[:1]}:
            raise Rejected(f"its arrays are not prototypes {[*wanted]} and counts [{wanted[0]}]")
        if not any(self.weighted_by_key in each for each in reply.content.metric_records.values()):
            raise Rejected(f"its metrics have no {self.weighted_by_key}")
        classes, prototypes = report_of(sent["prototypes"].float(), sent["counts"])
        check_values({"prototypes": prototypes})
        return classes, prototypes
