"""The ClientApp: enrolment and tasks, with failures turned into replies."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable

import torch
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedsap_app.client.round import ClientRound, Diverged
from fedsap_app.client.sites import (
    NodeConfig,
    UnusableImages,
    client_names,
    enrolled_site,
    is_real,
    pin,
    pin_images,
    reading_images,
)
from fedsap_app.common.errors import FedSAPError, InputError
from fedsap_app.common.hardware import keep_freed_memory
from fedsap_app.data.dataset import TRAIN, UNLABELLED
from fedsap_app.data.partitioning.census import skipped_note
from fedsap_app.engines.stand_ins import node_of
from fedsap_app.models.planning import plan_model
from fedsap_app.protocol.events import say, warn
from fedsap_app.protocol.messages import (
    Enrolment,
    Problem,
    Request,
    Task,
    arrays_of,
    code_hash,
    header,
    pack,
    to_record,
    to_tensors,
    unpack,
)
from fedsap_app.runs.progress import Profile
from fedsap_app.training.devices import choose_device
from fedsap_app.training.examples import check_fits, load_inputs

app = client_app = ClientApp()


@app.query()
def enrol(message: Message, context: Context) -> Message:
    return reply(message, context, _enrol)


@app.train()
def train(message: Message, context: Context) -> Message:
    return reply(message, context, _perform)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return reply(message, context, _perform)


def reply(
    message: Message, context: Context, handle: Callable[[Message, NodeConfig], RecordDict]
) -> Message:
    if header(message, "code") != code_hash():  # The server sees our hash and explains.
        return Message(pack(Problem(text="it runs other code")), reply_to=message)
    node = node_of(message, context)
    try:
        return Message(handle(message, node), reply_to=message)
    except Exception as error:
        problem = _describe(error, is_real(node))
        if problem is None:
            raise
        if is_real(node):
            expected = isinstance(error, FedSAPError | OSError)
            say(str(error) if expected else traceback.format_exc(), logging.ERROR)
            if message.metadata.message_type == MessageType.QUERY:  # The server has no name yet.
                problem.text = f"{node.get('site', 'unnamed')}: {problem.text}"
        return Message(pack(problem), reply_to=message)


def _describe(error: Exception, real: bool) -> Problem | None:
    """What the server is told. From a real site, that is never a text that could name an image."""
    if isinstance(error, UnusableImages) and real:
        return Problem(text="its images cannot be used. Its own log says why.", bad_input=True)
    if isinstance(error, FedSAPError):
        bad_input, diverged = isinstance(error, InputError), isinstance(error, Diverged)
        return Problem(text=str(error), bad_input=bad_input, diverged=diverged)
    if isinstance(error, OSError):
        cause = error.strerror if real else error
        return Problem(text=f"its disk failed: {cause}. Check free space and permissions there.")
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and "memory" in str(error)
    ):
        return Problem(
            text="it ran out of memory. Lower workers, or start a new run with a lower "
            "train.batch-size or data.image-size."
        )
    return (
        Problem(text=f"it raised {type(error).__name__}. Its own log says more.") if real else None
    )


def begin(message: Message, node: NodeConfig, copy: int = 0) -> ClientRound:
    """Do all that a task asks for, up to training."""
    task = unpack(message, Task)
    site = enrolled_site(node, task)
    torch.set_num_threads(site.threads)
    keep_freed_memory()
    work = ClientRound(site, task, copy)
    work.begin(to_tensors(arrays_of(message)))
    return work


def _perform(message: Message, node: NodeConfig) -> RecordDict:
    work = begin(message, node)
    upload = work.finish(work.train()) if work.task.train else {}
    if work.task.closing and not work.site.simulated:
        say(f"This site's model is in {work.site.model_folder}")
    return pack(work.outcome, to_record(upload))


def _enrol(message: Message, node: NodeConfig) -> RecordDict:
    """Fix this client's images and model, and do the slow preparation before any deadline runs."""
    request = unpack(message, Request)
    enrolment = Enrolment(profile=None)
    if not is_real(node):
        enrolment.clients = len(client_names(node, request))
        enrolment.nodes = int(node.get("num-partitions", 1))
        if int(node["partition-id"]) >= enrolment.clients:
            return pack(enrolment)
    site = enrolled_site(node, request)
    settings, device = site.settings, choose_device(site.device)
    torch.set_num_threads(site.threads)
    with reading_images():
        for note in pin_images(site, node, request):
            warn(note)
        images = site.images()
    pin(
        site.state / "blueprint.json",
        lambda: plan_model(
            settings, site.model_name, site.weights(), images.native_shape
        ).model_dump_json(),
    )
    blueprint = site.blueprint()
    for held in (images, site.images(site.pooled)) if site.pooled else (images,):
        check_fits(held, blueprint, settings.data.resident_gb)
    weights = site.weights(blueprint)
    with reading_images():
        _, enrolment.encoded = load_inputs(images, blueprint, weights, device)
    enrolment.skipped = len(images.skipped)
    if site.simulated and node["partition-id"] == 0:
        enrolment.notes = skipped_note(images.skipped, most=10)
    counts = Counter(key for key, s in zip(images.labels, images.splits, strict=True) if s == TRAIN)
    minimum = settings.data.share_minimum
    shared = {key: n if n >= minimum else 0 for key, n in sorted(counts.items())}
    # The true total would give a withheld count away. Averaging weights needs it, though.
    tell_total = site.simulated or settings.info.shares_weights
    enrolment.profile = Profile(
        name=site.name,
        simulated=site.simulated,
        classes=images.classes,
        counts=shared,
        train_images=counts.total() if tell_total else sum(shared.values()),
        unlabelled_images=images.splits.count(UNLABELLED),
        blueprint=blueprint,
        feature_dim=site.fresh_network(blueprint, 2).head.in_features,
        device=device.type,
    )
    return pack(enrolment)
