"""Fixing a client's images and model, and doing the slow preparation before any deadline runs."""

import math
from itertools import compress

import torch

from fedsap_app.common.events import ProgressMeter
from fedsap_app.common.names import site_label
from fedsap_app.config.schema import check_sampler_is_installed
from fedsap_app.data.cache import check_cache
from fedsap_app.data.table import TRAIN, UNLABELLED, ImageTable
from fedsap_app.data.window import FULL_SCALES
from fedsap_app.federation.client.owner import NodeConfig
from fedsap_app.federation.client.site import BLUEPRINT, Site, pin, reading_images
from fedsap_app.federation.client.sites import AnySite, kind_of
from fedsap_app.federation.messages import Enrolment, Request
from fedsap_app.models.blueprint import Blueprint
from fedsap_app.models.front import with_int8_where_faster
from fedsap_app.models.network import plan_model
from fedsap_app.models.tuning import blocks_for
from fedsap_app.privacy.noise import noise_scale
from fedsap_app.results.progress import Profile
from fedsap_app.training.devices import choose_device, gpu_problem
from fedsap_app.training.examples import load_inputs
from fedsap_app.training.tasks import task_of

_sizes: dict[Blueprint, tuple[int, int]] = {}


def prepare(node: NodeConfig, request: Request) -> Enrolment:
    enrolment = kind_of(node).headcount(node, request)
    if enrolment.spare:
        return enrolment
    site = kind_of(node).of(node, request)
    settings = site.settings
    device = choose_device(site.device)
    torch.set_num_threads(site.threads)
    check_cache()
    if settings.privacy.is_noisy and site.traits.noisable:
        _check_budget(site, request.experiment)
    with reading_images():
        enrolment.notes = site.pin_images(node, request)
        images = site.images()
    is_first_or_real = not node.get("partition-id")
    has_no_gpu = site.device == "auto" and device.type == "cpu"
    if is_first_or_real and has_no_gpu and (problem := gpu_problem()):
        enrolment.notes.append(f"{site.name} trains on the CPU. {problem}")
    _pin_model(site, images, device)
    # The server settles how many blocks are tuned once it knows all devices. Prepare the likeliest.
    blueprint = site.blueprint().tuned_in(settings.model.tuned_blocks or blocks_for([device.type]))
    weights = site.weights(blueprint)
    if blueprint.is_precomputed or not images.store:  # Arrays are decoded already.
        meter = ProgressMeter(
            "Encoding", "images", site_label(site.name, enrolment.clients, lone="")
        )
        with reading_images():
            source = images, blueprint, weights, device, site.cores
            enrolment.encoded = load_inputs(*source, meter, resident_gb=0)[1]
    enrolment.profile = _profile(site, images, blueprint, device.type, request.experiment)
    if enrolment.profile.hides_counts:
        enrolment.encoded = 0
    return enrolment


def _pin_model(site: AnySite, images: ImageTable, device: torch.device) -> None:
    settings = site.settings
    has_parts = settings.reads_patches or settings.tunes_through_parts
    model = site.traits, site.model_name, site.weights(), images.native_shape, has_parts

    def planned() -> str:
        blueprint = plan_model(settings.model, settings.data, *model)
        return with_int8_where_faster(blueprint, device).model_dump_json()

    pin(site.state / BLUEPRINT, planned, durable=not site.is_simulated)


def _profile(
    site: AnySite, images: ImageTable, blueprint: Blueprint, device: str, experiment: str
) -> Profile:
    """What the server is told about the client."""
    privacy = site.settings.privacy
    sender = site.sender(experiment)
    shared, shared_images = _shared_counts(images, site.settings.data.share_minimum)
    learns = TRAIN in images.splits or site.traits.label_free or bool(privacy.epsilon)
    feature_dim, model_bytes = _size_of(site, blueprint)
    # The true total would give a withheld count away. Averaging weights needs it, though.
    tells_total = site.is_simulated or site.traits.shares_weights
    profile = Profile(
        name=site.name,
        simulated=site.is_simulated,
        classes=images.classes,
        counts=shared,
        train_images=len(images.rows_in(TRAIN)) if tells_total else shared_images,
        unlabelled_images=len(images.rows_in(UNLABELLED)) if learns else 0,
        learns=learns,
        window=None if site.is_simulated or privacy.is_noisy else _rounded_window(images),
        window_is_set=images.rendering.is_set,
        blueprint=site.blueprint(),
        feature_dim=feature_dim,
        model_bytes=model_bytes,
        device=device,
        mask_key=sender.keys.public() if privacy.secure_sum else None,
    )
    # Counts are part of the sum, or of what the noise covers, or of no use to the server.
    if not (privacy.is_on or (site.policy and site.traits.sends_nothing)):
        return profile
    hidden: dict[str, object] = {"counts": {}, "train_images": 0, "hides_counts": True}
    if privacy.is_noisy:
        hidden |= {"unlabelled_images": 0, "reliance": sender.reliance}
    else:
        hidden["is_shared"] = profile.sharing
    return profile.model_copy(update=hidden)


def _shared_counts(images: ImageTable, minimum: int) -> tuple[dict[str, int], int]:
    """The training images that may be in its sums: of each class that it trains on, and in all."""
    keys = sorted(images.classes)
    rows = torch.tensor(images.splits) == TRAIN
    if not rows.any():
        return {}, 0
    targets = torch.from_numpy(images.targets(keys))[rows]
    task = task_of(targets)
    is_shared = task.shared_rows(targets, torch.tensor(images.groups)[rows], minimum)
    held, shared = (
        task.of_classes(task.counts(each, task.outputs(len(keys)))).tolist()
        for each in (targets, targets[is_shared])
    )
    return dict(compress(zip(keys, shared, strict=True), held)), int(is_shared.sum())


def _rounded_window(images: ImageTable) -> tuple[float, float] | None:
    """Return the window to tell. One from the images must not give a pixel's value away."""
    if not (images.rendering.window and images.deep.any()):
        return None
    low, high = window = images.rendering.window
    if images.rendering.is_set or (low == 0 and high in FULL_SCALES):
        return window
    digits = 1 - math.floor(math.log10(high - low))
    return round(low, digits), round(high, digits)


def _size_of(site: Site, blueprint: Blueprint) -> tuple[int, int]:
    """The features' width and the weights' bytes.

    Remembered, since a simulation's clients would each build a network to learn the same.
    """
    if blueprint not in _sizes or site.settings.plugins:
        network = site.fresh_network(blueprint, 2)
        weights = sum(tensor.nbytes for tensor in network.state_dict().values())
        _sizes[blueprint] = network.head.in_features, weights
    return _sizes[blueprint]


def _check_budget(site: Site, experiment: str) -> None:
    """Refuse a release that the site cannot afford. A resumed run may have made its own."""
    check_sampler_is_installed()
    privacy = site.settings.privacy
    ledger = site.sender(experiment).ledger
    assert privacy.epsilon
    if ledger and all(each.experiment != experiment for each in ledger.releases()):
        ledger.check(noise_scale(privacy.epsilon, privacy.delta))
