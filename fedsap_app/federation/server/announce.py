"""What the server tells the user while a run goes on."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from fedsap_app.common.errors import listing
from fedsap_app.common.events import FolderNamed, RoundDone, Waiting, emit, say, warn
from fedsap_app.common.machine import Workers, count_gpus
from fedsap_app.common.names import printable, site_in_a_sentence
from fedsap_app.config.registry import METHODS, methods_with
from fedsap_app.config.schema import FEWEST_ROUNDS_THROUGH_PARTS, PART_ROUNDS, Settings
from fedsap_app.federation.messages import Enrolment, Request
from fedsap_app.federation.server.membership import server_folder
from fedsap_app.federation.server.strategy import BaseStrategy
from fedsap_app.results.progress import Profile, Progress
from fedsap_app.results.tables import closing_table, opening_sentences
from fedsap_app.results.warnings import in_short

FEW = 12  # With more simulated clients, they are not named one by one.


def folder(path: Path) -> None:
    emit(FolderNamed(text=f"Run folder         {printable(str(path))}", folder=str(path)))


def round_done(done: int, rounds: int, seconds_left: float, detail: str) -> None:
    detail = f"{timedelta(seconds=round(seconds_left))} left{detail}"
    emit(
        RoundDone(text=f"Round {done}/{rounds}, {detail}", round=done, rounds=rounds, detail=detail)
    )


def waiting(stage: str, sites: Iterable[str]) -> None:
    """Tell `deploy status` which sites the run waits for."""
    if server_folder():
        emit(Waiting(stage=stage, sites=list(sites)))


def joined(profile: Profile, enrolment: Enrolment, request: Request, enrolled: int) -> None:
    name = site_in_a_sentence(profile.name, enrolment.clients)
    few = (enrolment.clients or 0) <= FEW
    traits = request.traits
    for note in enrolment.notes:
        warn(note[:5000])
    if not profile.learns and traits.serves_unlabelled:
        say(f"{name} joined without labels. It sends nothing, and receives a model.")
    elif not profile.learns:
        warn(
            f"{name} has no labels, so method={request.settings.method} goes on without it. These "
            f"would give it a model: {methods_with('serves_unlabelled')}."
        )
    elif profile.hides_counts:
        if few:
            held = f" with {len(profile.sharing)} classes" if profile.sharing else ""
            say(f"{name} joined{held}, on {profile.device}.")
    elif few or enrolment.encoded:
        encoded = f"; encoded {enrolment.encoded} new images" if profile.blueprint.frozen else ""
        extra = profile.unlabelled_images
        unlabelled = f" and {extra} without labels" if extra else ""
        say(
            f"{name} joined with {profile.train_images} training images of "
            f"{len(profile.counts)} classes{unlabelled}, on {profile.device}{encoded}."
        )
    if few or enrolled <= FEW:
        _withheld_classes(name, profile, request)


def _withheld_classes(name: str, profile: Profile, request: Request) -> None:
    withheld = [profile.classes[key] for key, shared in profile.sharing.items() if not shared]
    if not withheld:
        return
    traits = request.traits
    why = f"fewer than data.share-minimum={request.settings.data.share_minimum} training images"
    why += " or groups"
    if traits.shares_weights:
        warn(f"{name} has {why} of {listing(withheld)}, yet they shape the weights it sends.")
    elif traits.shares_class_statistics:
        say(f"{name} shares nothing of {listing(withheld)}: {why}.")


def results(summary: Mapping[str, Any], strategy: BaseStrategy, how_to_resume: str) -> None:
    settings = strategy.settings
    progress = strategy.progress
    if undelivered := summary["not_evaluated"]:
        warn(f"No model was written at {listing(undelivered)}. {how_to_resume}")
    heard = set(progress.heard(strategy.part_rounds))
    if unheard := [name for name in progress.learners if name not in heard]:
        is_lone = strategy.closed_form and settings.privacy.secure_sum and len(unheard) == 1
        remedy = "A new run takes it in." if is_lone else "Resuming with more rounds lets them."
        warn(f"Took part in no round: {listing(unheard)}. {remedy}")
    bare = [name for name, scores in strategy.scores.items() if scores.model is None]
    if bare and not (strategy.label_free or settings.privacy.is_noisy):
        warn(
            f"No model was written at {listing(bare)}, for lack of labelled training images. "
            f"These methods serve such a site: {methods_with('serves_unlabelled')}."
        )
    by_site = progress.has_named_sites(settings)
    if sentences := opening_sentences(summary, by_site):
        say("\n".join(["", *map(printable, sentences)]))
    for text in in_short(summary["warnings"], by_site):
        warn(text)
    say("\n".join(["", *closing_table(summary, settings, progress)]))
    clients = summary["per_client"].items()
    if kept := [name for name, s in clients if s.get("choices", {}).get("latest") == "kept"]:
        warn(
            f"The model in use stays at {listing(kept)}, where it names more classes than the new "
            "one, or is clearly better. Its owner can choose with `fedsap deploy models`."
        )


def few_rounds(settings: Settings) -> None:
    if settings.can_read_patches and not settings.reads_patches:
        needed = PART_ROUNDS + 1
    elif settings.can_tune_through_parts and not settings.tunes_through_parts:
        needed = FEWEST_ROUNDS_THROUGH_PARTS
    else:
        return
    say(
        f"With rounds={settings.rounds} the classifier sees only a summary of each image. For "
        f"small defects, start a run with rounds={needed} or more, which reads its patches."
    )


def unused_images(request: Request, progress: Progress) -> None:
    method = request.settings.method
    traits = request.traits
    unlabelled = sum(member.unlabelled_images for member in progress.members.values())
    # A user's method may use them without declaring it.
    if unlabelled and request.settings.data.is_multi_label:
        say(f"data.task=multi-label does not use the {unlabelled} unlabelled images.")
    elif unlabelled and method in METHODS and not (traits.pseudo_labels or traits.label_free):
        say(f"{method} does not use the {unlabelled} unlabelled images; fedsap would.")


def idle_gpus(settings: Settings, progress: Progress) -> None:
    members = progress.members.values()
    on_cpu = settings.device == "auto" and not any(m.device == "cuda" for m in members)
    if on_cpu and progress.is_simulated and (gpus := count_gpus()):
        workers = Workers.plan(len(members), settings.num_threads, gpus)
        warn(
            "This machine's GPU is idle. With a CUDA build of PyTorch, add to `flwr run`: "
            f"--federation-config '{workers.federation_config(len(members))}'"
        )
