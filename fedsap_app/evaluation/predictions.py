"""The table of predictions, of which every figure about a classifier is a function."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Predictions:
    """A row for each image, on the CPU."""

    probabilities: Tensor  # [images, classes]
    targets: Tensor
    groups: Tensor  # Equal numbers mark the images of one patient, say, or copies.

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def named(self) -> Tensor:
        return self.probabilities.argmax(1)

    @property
    def right(self) -> Tensor:
        return self.named == self.targets

    @property
    def confidence(self) -> Tensor:
        return self.probabilities.amax(1)

    @property
    def classes(self) -> list[int]:
        """Those that have an image here."""
        return sorted(set(self.targets.tolist()))
