"""The sites in one attempt at a secure sum, and how they share the noise."""

from collections.abc import Collection, Mapping

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt


class MaskKey(BaseModel):
    """A site's public key for one run's secure sums, in hexadecimal."""

    public: str = Field(pattern=r"^[0-9a-f]{64}$")
    signature: str = Field(pattern=r"^([0-9a-f]{2}){0,200}$")


class Cohort(BaseModel):
    attempt: str = Field(pattern=r"^[0-9a-f]{32}$")
    keys: dict[str, MaskKey]
    is_sealed: bool = False  # Whether the total stays hidden until every site has opened it.
    # A site adds the noise's variance divided by its number here, or else all of it.
    divisors: dict[str, PositiveInt] = Field(default_factory=dict)

    def divisor(self, site: str) -> int:
        return self.divisors.get(site, 1)


class Reliance(BaseModel):
    """Whose noise a site counts on, and how many of those it allows to fail it."""

    counts_on: tuple[str, ...] = Field((), max_length=10_000)
    colluders: NonNegativeInt = 0

    def partners(self, site: str, cohort: Collection[str]) -> set[str]:
        """The sites whose noise makes up this site's guarantee, itself among them."""
        return {site, *set(self.counts_on) & set(cohort)}

    def largest_divisor(self, site: str, cohort: Collection[str]) -> int:
        """If no partner's is larger, the honest partners add the whole variance together."""
        return max(1, len(self.partners(site, cohort)) - self.colluders)

    def accepts(self, site: str, cohort: Cohort) -> bool:
        most = self.largest_divisor(site, cohort.keys)
        return all(cohort.divisor(each) <= most for each in self.partners(site, cohort.keys))


def noise_divisors(reliances: Mapping[str, Reliance]) -> dict[str, int]:
    """The least noise that every site of a cohort accepts."""
    divisors = dict.fromkeys(reliances, len(reliances))
    for site, reliance in reliances.items():
        most = reliance.largest_divisor(site, reliances)
        for partner in reliance.partners(site, reliances):
            divisors[partner] = min(divisors[partner], most)
    return divisors
