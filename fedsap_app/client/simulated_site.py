"""A client in a simulation."""

import json
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from pathlib import Path

from flwr.app import Message

from fedsap_app.client.failures import describe
from fedsap_app.client.features import keep_features
from fedsap_app.client.owner import (
    NodeConfig,
)
from fedsap_app.client.site import Site, pin
from fedsap_app.common.files import write_atomically
from fedsap_app.common.names import folder_name
from fedsap_app.common.stored import RESTORE, read_stored
from fedsap_app.data.client_images import ClientImages
from fedsap_app.data.partitioning.census import skipped_note
from fedsap_app.data.partitioning.partitions import Partition, partition
from fedsap_app.data.sources.opening import open_source
from fedsap_app.evaluation.scores import Scores
from fedsap_app.geometry.rules import Rules
from fedsap_app.inference.training_images import IMAGES as IMAGE_LIST
from fedsap_app.models.network import Network
from fedsap_app.protocol.messages import Enrolment, Outcome, Problem, Request, Task
from fedsap_app.runs.folder import ANSWERS, IMAGES, RunFolder
from fedsap_app.runs.mode import SIMULATION
from fedsap_app.training.learner import Learner


class SimulatedSite(Site):
    """One part of the run's data, with its state in the run folder. It has no secrets."""

    mode = SIMULATION

    @classmethod
    def of(cls, node: NodeConfig, request: Request) -> "SimulatedSite":
        settings, run = request.settings, RunFolder(Path(request.run_folder))
        number = int(node["partition-id"])
        name, state = _client_names(node, request)[number], run.client_state(number)
        probes = request.traits.label_free and number == 0
        return cls(
            name=name,
            settings=settings.with_secure_sum(False),
            traits=request.traits,
            state=state,
            model_folder=run.path / "clients" / folder_name(name),
            model_name=settings.model.name_of(number),
            local_weights=settings.model.weights,
            device=settings.device,
            threads=settings.num_threads,
            common=state.with_name("common.json"),
            pooled=state.with_name("pooled.json") if probes else None,
        )

    @staticmethod
    def headcount(node: NodeConfig, request: Request) -> Enrolment:
        clients, nodes = len(_client_names(node, request)), int(node.get("num-partitions", 1))
        spare = int(node["partition-id"]) >= clients
        return Enrolment(profile=None, clients=clients, nodes=nodes, spare=spare)

    @staticmethod
    def log(node: NodeConfig, message: Message, reply: Message) -> None:
        pass

    @staticmethod
    def explain(error: Exception, node: NodeConfig, enrolling: bool, is_noisy: bool) -> Problem:
        if problem := describe(error):
            return problem
        raise error  # With its traceback, for whoever is debugging.

    def pin_images(self, node: NodeConfig, request: Request) -> list[str]:
        number, data, seed = int(node["partition-id"]), self.settings.data, self.settings.seed
        for path in self.state / IMAGES, self.common, self.pooled:
            if path and not path.exists():
                divided = _partition(request.model_dump_json(), int(node.get("num-partitions", 1)))
                divided = divided.revealed() if path == self.pooled else divided
                rows = divided.rows(number)
                if path == self.common:
                    rows = divided.common_rows(data.common_per_class, seed)
                pin(
                    path,
                    ClientImages.of(divided, rows).to_json,
                    durable=path != self.state / IMAGES,
                )
        return [] if number else skipped_note(self.images().skipped, most=10)

    def keeping_failures(self) -> AbstractContextManager[None]:
        return nullcontext()

    def reported(self, outcome: Outcome) -> Outcome:
        return outcome

    def images_to_declare(self, held: int, shared: int) -> int:
        return held

    @property
    def image_list(self) -> Path:
        return self.model_folder / IMAGE_LIST

    def after_scoring(self, learner: Learner, network: Network, rules: Rules) -> None:
        keep_features(self.state, self.settings, learner.round - 1, network, rules, learner.data)

    def before_closing(self) -> None:
        pass

    def after_closing(self, learner: Learner, scores: Scores, task: Task) -> Scores:
        return scores

    def keep_answers(self, right: list[bool]) -> None:
        """Which test images were named rightly, so that a comparison can pair two runs."""
        write_atomically(self.state / ANSWERS, json.dumps(right), durable=False)


def _client_names(node: NodeConfig, request: Request) -> list[str]:
    """The simulation's clients, fixed by the first node to ask."""
    path, nodes = Path(request.run_folder, "state", "clients.json"), node.get("num-partitions", 1)
    pin(path, lambda: json.dumps(_partition(request.model_dump_json(), int(nodes)).names))
    return _read_names(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _read_names(path: Path, modified: int) -> list[str]:
    return read_stored(path, list[str], RESTORE)


@lru_cache(maxsize=1)
def _partition(request_json: str, nodes: int) -> Partition:
    request = Request.model_validate_json(request_json)
    settings = request.settings
    return partition(open_source(settings.data), settings, request.traits.label_free, nodes)
