"""The sites in a secure sum: how they share the noise, and what the server can tell apart."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from fedsap_app.common.errors import listing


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
        """Return the largest divisor of the noise that a site accepts.

        If no partner's is larger, the honest partners add the whole variance together.
        """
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


class Exposure(BaseModel):
    sites: list[str] = []  # Those in the latest total.
    sites_changed: bool = False  # Whether a site has been in totals with different others.
    lone_classes: list[str] = []  # Those whose total has come from one site.

    def after(self, shared: Mapping[str, Collection[str]], repeats: bool) -> "Exposure":
        """Return the exposure with one more total, of sites that share these classes.

        If the method `repeats` its uploads, a site that sat the last total out can be in this one.
        """
        holders = Counter(name for classes in shared.values() for name in classes)
        lone = {name for name, count in holders.items() if count == 1}
        is_other = set(self.sites) not in (set(), set(shared))
        overlaps = repeats or not shared.keys().isdisjoint(self.sites)
        return Exposure(
            sites=sorted(shared),
            sites_changed=self.sites_changed or (is_other and overlaps),
            lone_classes=sorted({*self.lone_classes, *lone}),
        )


def privacy_notes(summary: Mapping[str, Any]) -> list[str]:
    """What the closing table and the report say of a run's protections."""
    privacy = summary.get("privacy") or {}
    notes = _about_sums(privacy) if privacy.get("secure_sum") else []
    if privacy.get("epsilon"):
        unit = privacy.get("unit", "image")
        is_real = summary["accuracy"]["head"] is None
        scores = "stay in each site's log" if is_real else "are exact. Real sites would keep them"
        notes.append(
            f"ε = {privacy['epsilon']:g}, δ = {privacy['delta']:g} per {unit}. Scores {scores}."
        )
    return notes


def _about_sums(privacy: Mapping[str, Any]) -> list[str]:
    seen = Exposure.model_validate(privacy.get("exposure", {}))
    notes = []
    if seen.lone_classes:
        notes.append(f"The total of {listing(seen.lone_classes)} came from one site each.")
    if seen.sites_changed:
        notes.append("The sites changed, so the difference of two totals can be close to one's.")
    # Under noise no site says which classes it holds, so a lone one would go unnoticed.
    is_sure = seen.sites and not notes and not privacy.get("epsilon")
    claim = ": of the uploads, the server saw only totals." if is_sure else " were used."
    if len(seen.sites) == 2:
        notes.append("With two sites, each can work out the other's upload.")
    return [f"Secure sums{claim}", *notes]
