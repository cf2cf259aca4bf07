"""Answering Flower's own strategies, which send a model's weights and know nothing of enrolment.

To a site such a run is one of `fedavg` without secure sums, with the run config as its settings.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MessageType, MetricRecord, RecordDict

from fedsap_app.common.errors import InputError, PublicError
from fedsap_app.common.events import say, warn
from fedsap_app.common.names import natural_order
from fedsap_app.common.seeds import derive
from fedsap_app.common.tensors import Tensors
from fedsap_app.config import plugins
from fedsap_app.config.loading import override, presets
from fedsap_app.config.registry import load_method, traits_of
from fedsap_app.config.schema import Settings
from fedsap_app.data.partitions import partition
from fedsap_app.data.sources.opening import open_source
from fedsap_app.federation.client import enrolment
from fedsap_app.federation.client.owner import stock_experiment
from fedsap_app.federation.client.real_site import RealSite
from fedsap_app.federation.client.round import ClientRound
from fedsap_app.federation.client.sites import class_names, kind_of
from fedsap_app.federation.messages import (
    Enrolment,
    Request,
    Task,
    arrays_of,
    header,
    to_record,
    to_tensors,
)
from fedsap_app.models.network import Network, build_network, plan_model
from fedsap_app.models.weights import locate_weights
from fedsap_app.privacy.classes import spelt_by_key
from fedsap_app.results.folder import RunFolder
from fedsap_app.results.run_config import ON_SERVER, resolve, settings_from

AVERAGING = "fedavg"


def initial_arrays(context: Context) -> ArrayRecord:
    """The run's untrained model, with which one of Flower's own strategies can start.

    In a simulation this reads the data. For real sites, set `data.classes`. Raises `InputError`
    for bad settings or data.

        FedAvg().start(grid, initial_arrays(context), num_rounds=20)
    """
    on_server = context.state.config_records.get(ON_SERVER)
    if on_server and on_server["settings"] != settings_from(context.run_config).model_dump_json():
        raise InputError(
            "Under Flower's own strategies, sites cannot tell a typed default from the one in "
            'pyproject.toml, and would use the preset\'s value. Give it in set, as set="rounds=20".'
        )
    request = _request(context)
    settings = resolve(request.settings)
    name = request.settings.model.name[0]
    RunFolder.fresh(request.run_folder, AVERAGING)
    classes = spelt_by_key(settings.data.classes, settings.data)
    shape = None
    if not classes:
        divided = partition(open_source(settings.data), settings, False)
        classes = divided.images.classes
        shape = divided.images.native_shape
    say(f"Simulated clients will write their models to {request.run_folder}")
    weights = locate_weights(name, settings.model.weights)
    blueprint = plan_model(settings.model, settings.data, request.traits, name, weights, shape)
    torch.default_generator.manual_seed(derive(settings.seed, "start"))
    return to_record(_weights_of(build_network(blueprint, len(classes), weights)))


class StockRound(ClientRound):
    """Replies with one ArrayRecord and a MetricRecord, or with a MetricRecord alone."""

    @classmethod
    def of(cls, message: Message, context: Context) -> "StockRound":
        _check_message(message, context)
        node = context.node_config
        request = _request(context)
        joined = enrolment.prepare(node, request)
        classes = _classes_of(request, joined)
        done = int(header(message, "server-round"))
        method = load_method(AVERAGING)
        trains = message.metadata.message_type == MessageType.TRAIN
        if trains and done == 1:
            for note in joined.notes:
                warn(note)
        task = Task(
            **dict(request),
            round=done if trains else done + 1,
            learner=plugins.path_of(method.learner),
            options=plugins.path_of(method.Options),
            classes=classes,
            train=trains,
            evaluate=not trains,
            closing=not trains and done >= request.settings.num_rounds,
        )
        return cls(task, arrays_of(message), node)

    def read_arrays(self) -> Tensors:
        """The weights that arrived, with this client's own batch-norm counters, which stay here."""
        network = self.learner.network
        sent = to_tensors(self.arrays)
        shapes = {name: tensor.shape for name, tensor in _weights_of(network).items()}
        if {name: tensor.shape for name, tensor in sent.items()} != shapes:
            raise PublicError(
                "the arrays do not fit its model. Start the strategy from "
                "fedsap_app.initial_arrays(context), and set data.image-size."
            )
        # An optimiser on the server can take a variance below zero.
        variances = {n: t.clamp(min=0) for n, t in sent.items() if n.endswith("running_var")}
        return network.state_dict() | sent | variances

    def reply(self, metrics: Mapping[str, float]) -> RecordDict:
        if not self.task.train:
            assert self.outcome.scores is not None
            scores = self.outcome.scores
            found = {"num-examples": scores.test_images, "accuracy": scores.accuracy.head or 0.0}
            return RecordDict({"metrics": MetricRecord(dict(found))})
        upload = super().reply(metrics).array_records["arrays"]
        found = {"num-examples": len(self.learner.data.train), **metrics}
        arrays = ArrayRecord({name: upload[name] for name in self.arrays})
        return RecordDict({"arrays": arrays, "metrics": MetricRecord(dict(found))})


def _check_message(message: Message, context: Context) -> None:
    if not header(message, "server-round").isdecimal():
        raise PublicError("its message has no server-round in a ConfigRecord named config.")
    if header(message, "proximal-mu"):
        raise PublicError("it does not train with proximal-mu. Use method=fedprox instead.")
    node = context.node_config
    config = context.run_config
    names_a_file = config.get("resume") or config.get("preset") not in (None, "", *presets())
    if kind_of(node) is RealSite and names_a_file and not config.get("config"):
        raise PublicError("it reads no file that a server names. Use a preset from conf/.")


def _classes_of(request: Request, joined: Enrolment) -> dict[str, str]:
    """The run's classes in the model's order. Raises if this node cannot train on them."""
    if not (profile := joined.profile):
        raise InputError(
            f"it has no images, since the run has {joined.clients} clients for {joined.nodes} "
            f"nodes. Add --federation-config 'num-supernodes={joined.clients}'."
        )
    if not profile.learns:
        raise PublicError("it has no labelled images.")
    data = request.settings.data
    classes = spelt_by_key(data.classes, data)
    if profile.simulated and not classes:
        classes = class_names(request)
    if not profile.classes.keys() <= classes.keys():
        raise PublicError("it needs data.classes in the run config, with all of its classes.")
    return {key: classes[key] for key in sorted(classes, key=natural_order)}


def _weights_of(network: Network) -> Tensors:
    return {name: each for name, each in network.state_dict().items() if each.is_floating_point()}


def _request(context: Context) -> Request:
    folder = context.run_config.get("out") or Path("runs") / stock_experiment(context)
    return Request(
        settings=_as_averaging(settings_from(context.run_config)),
        traits=traits_of(AVERAGING),
        experiment=stock_experiment(context),
        run_folder=str(RunFolder.at(str(folder)).path),
    )


def _as_averaging(settings: Settings) -> Settings:
    if settings.privacy.is_on:
        raise PublicError(
            "Flower's own strategies cannot use privacy.secure-sum or privacy.epsilon. Leave that "
            "out, or use one of FedSAP's methods."
        )
    changes = {"method": AVERAGING, "privacy.secure-sum": False, "alone": False}
    return override(settings, changes | {"rounds": settings.num_rounds})
