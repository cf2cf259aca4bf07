"""How much better a classifier does than the site's own, on the same test images."""

import math
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt

from fedsap_app.evaluation.measures import Z

Difference = Annotated[float, Field(ge=-1, le=1)]


class Gain(BaseModel):
    """A measure minus the same alone, with a 95% interval."""

    only_federated: NonNegativeInt  # Images that only the federated model got right.
    only_alone: NonNegativeInt
    difference: Difference
    low: Difference
    high: Difference
    is_balanced: bool = False  # Of balanced accuracy. A comparison's are of plain accuracy.
    # Whether most of a loss is from naming classes that the site lacks. That is the price of being
    # able to, and the site's own images cannot show what it buys.
    names_more: bool = False

    @classmethod
    def of(cls, won: int, lost: int, difference: float, discord: float, groups: float) -> Self:
        """The interval is Agresti and Min's (2005): Wald's, with half a group more in each cell.

        `discord` is the mean square of the groups' differences.
        """
        centre = groups * difference / (groups + 2)
        margin = Z * math.sqrt(groups * (discord - difference * centre) + 1) / (groups + 2)
        low, high = max(centre - margin, -1), min(centre + margin, 1)
        return cls(only_federated=won, only_alone=lost, difference=difference, low=low, high=high)

    @classmethod
    def unpaired(cls, ours: float, alone: float, images: int) -> Self:
        """From two accuracies, as if the two classifiers differed on as many images as they can."""
        difference, discord = ours - alone, min(ours + alone, 2 - ours - alone)
        won, lost = (round(images * (discord + sign * difference) / 2) for sign in (1, -1))
        return cls.of(won, lost, difference, discord, images)

    @property
    def verdict(self) -> str:
        if self.names_more:
            return "names more"
        if self.low > 0 or self.high < 0:
            return "gains" if self.low > 0 else "loses"
        return "may gain" if self.difference > 0 else "may lose" if self.difference else "even"

    def __str__(self) -> str:
        return f"{100 * self.difference:+.1f} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"
