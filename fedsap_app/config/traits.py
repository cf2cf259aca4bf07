"""What a method declares of itself, so that nothing has to know it by name."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

ABOUT_THE_TOTAL = ("summable", "noisable")
ABOUT_THE_LEARNER = ("stackable", "multi_label", "serves_unlabelled")
# The server hooks whose result cannot depend on who sent which part of a total.
BLIND_TO_SENDERS = {
    *("__init__", "start", "summary", "cohort"),
    *("initial_state", "loss_weights", "check_upload", "conclude"),
}


@dataclass(eq=False, repr=False)
class Traits:
    """What a method declares on its class. An instance is a copy, for code without the class."""

    shares_weights: bool = False
    shares_class_statistics: bool = False
    closed_form: bool = False  # Solved in one round on frozen features, with no adapter.
    tunes_encoder: bool = False  # Trains the adapters of `model.rank`, inside a frozen encoder.
    two_depths: bool = False  # Shares features from inside the encoder too.
    cosine_head: bool = False
    pseudo_labels: bool = False  # Learns from unlabelled images beside labelled ones.
    label_free: bool = False  # Trains on every image, and on no label.
    multi_label: bool = False  # Can do `data.task=multi-label`.
    serves_unlabelled: bool = False  # Has a classifier for a site without labels.
    trains_alone: bool = False  # So there is nothing for `alone` to add.
    summable: bool = False  # The server needs only the uploads' total, so secure sums can serve.
    noisable: bool = False  # It can work from noisy moments, for `privacy.epsilon`.
    stackable: bool = False  # One plain fit, whose losses are the same at every client.
    replayable: bool = True  # A step changes only tensors, so a CUDA graph can repeat it.
    revision: int = 1  # Raised when its numbers change, so that a resume can say so.
    caveat: str = ""  # What a report says beside its results.

    @staticmethod
    def of(method: type) -> "Traits":
        """What a class declares or inherits, without the promises that it may have broken."""
        traits = Traits(**{trait.name: getattr(method, trait.name) for trait in fields(Traits)})
        for promise in ABOUT_THE_TOTAL + ABOUT_THE_LEARNER:
            if getattr(traits, promise) and not _still_holds(promise, method):
                setattr(traits, promise, False)
        return traits

    @property
    def needs_one_model(self) -> bool:
        return self.shares_weights or self.closed_form or self.two_depths

    @property
    def shares_classifier(self) -> bool:
        """Whether a client's head can have learned from classes that the client lacks."""
        return self.shares_weights or self.closed_form

    @property
    def shares_matrix(self) -> bool:
        """Whether it sends the features' second moments."""
        return self.closed_form or self.tunes_encoder

    @property
    def sends_nothing(self) -> bool:
        return self.trains_alone and self.summable  # A subclass with an upload is not summable.

    @property
    def shares_only_statistics(self) -> bool:
        return self.shares_class_statistics and not self.shares_weights


def _still_holds(promise: str, method: Any) -> bool:
    """Whether a method has left alone all that a promise of one of its bases rests on."""
    promiser: Any = next(base for base in method.__mro__ if promise in vars(base))
    overridden = {
        name
        for name, hook in inspect.getmembers(promiser, inspect.isfunction)
        if getattr(method, name) is not hook
    }
    if promise in ABOUT_THE_TOTAL:
        return overridden <= BLIND_TO_SENDERS and method.learner.upload is promiser.learner.upload
    if promise == "stackable" and "personal" in overridden:
        return False
    return method.learner is promiser.learner
