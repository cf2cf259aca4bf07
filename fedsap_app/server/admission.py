"""Deciding from their profiles whether clients fit together, and on what label map."""

from collections.abc import Iterable

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.names import natural_order
from fedsap_app.config.traits import Traits
from fedsap_app.data.partitioning.census import nothing_shared
from fedsap_app.data.sources.catalogue import aimed_classes, class_key, normal_class, spelling
from fedsap_app.data.window import spelt
from fedsap_app.protocol.messages import Request
from fedsap_app.runs.progress import Profile, Progress

SAME_WINDOW = 0.05  # Of its width.


def objection(
    profile: Profile, peers: Iterable[Profile], progress: Progress, request: Request
) -> str | None:
    """Why a client cannot join those that have, if it cannot. It is compared with `peers`."""
    name, members, classes = profile.name, progress.members, progress.classes
    traits, counts = request.traits, [0, *profile.counts.values()]
    if not {*profile.counts, *profile.is_shared} <= set(profile.classes) or (
        (max if request.settings.data.is_multi_label else sum)(counts) > profile.train_images
    ):
        return f"{name} reports class counts that do not add up."
    if name in members and members[name].counts != profile.counts:
        return f"{name} has other images than it enrolled with. Restore its state folder."
    if (classes or progress.round) and (
        unknown := [n for key, n in profile.classes.items() if key not in classes]
    ):
        return (
            f"{name} brings classes that this run does not have: {listing(unknown)}. Start a "
            "new run, with data.classes or data.aliases if need be."
        )
    for other in other_windows(profile, progress, traits):
        if not (profile.window_is_set and other.window_is_set) and profile.window and other.window:
            both = min(profile.window + other.window), max(profile.window + other.window)
            return (
                f"{name} scales its deep images by the window {spelt(profile.window)}, and "
                f"{other.name} by {spelt(other.window)}, so one value would look different at the "
                f"two. Set data.window={spelt(both)}. If their scales really differ, have "
                "each owner set `window` in site.yaml."
            )
    for other in peers:
        mine, theirs = profile.blueprint, other.blueprint
        if profile.mode != other.mode:
            return f"{name} and {other.name} must both have, or both lack, their own data."
        if mine.name == theirs.name and mine.weights_digest != theirs.weights_digest:
            return f"{name} has other pretrained weights than {other.name}. Use one copy."
        if profile.feature_dim != other.feature_dim:
            return f"{name} and {other.name} differ in feature width. Set model.features."
        if traits.needs_one_model and mine != theirs:
            return f"{name} and {other.name} differ in image shape. Set data.image-size."
    return None


def other_windows(profile: Profile, progress: Progress, traits: Traits) -> list[Profile]:
    """The members whose window is not this one's."""
    if profile.window is None or traits.sends_nothing:
        return []
    (low, high), others = profile.window, progress.members.values()
    return [
        other
        for other in others
        if other.window and other.name != profile.name
        if max(abs(other.window[0] - low), abs(other.window[1] - high)) > SAME_WINDOW * (high - low)
    ]


def label_map(progress: Progress, request: Request) -> dict[str, str]:
    data, members = request.settings.data, progress.members.values()
    classes: dict[str, str] = {}
    for member in members:
        for key, name in member.classes.items():
            classes[key] = max(name, classes.get(key, name))
    for name in data.classes:
        if name not in classes:
            classes[class_key(name, data)] = spelling(name, data)
    if not progress.learners:
        raise InputError(
            "No site has labelled training images. Check their folders, or wait for more with "
            "clients=N."
        )
    if len(classes) < 2 and not (request.traits.label_free or (classes and data.is_multi_label)):
        raise InputError(
            f"The sites hold one class, {listing(classes.values())}, and a classifier needs "
            "two. Check their folders, wait for more with clients=N, or set data.classes."
        )
    aimed_classes(request.settings.target, data, classes)
    normal_class(request.settings.target, data, classes)
    return {key: classes[key] for key in sorted(classes, key=natural_order)}


def check_something_is_shared(progress: Progress, request: Request) -> None:
    shared = any(
        request.settings.privacy.epsilon or any(member.sharing.values())
        for member in progress.members.values()
    )
    if request.traits.shares_only_statistics and not shared:
        raise InputError(nothing_shared(request.settings.data.share_minimum))
