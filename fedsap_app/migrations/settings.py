"""Stored settings and policies, as they are written today."""

from collections.abc import Mapping
from typing import Any

from fedsap_app.config.registry import METHODS, traits_of
from fedsap_app.migrations.keys import with_todays_keys

RETIRED_RULES = ("secure-sum", "retries")  # What they could ask for now holds at every site.


def stored_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A run that was stored without `privacy.whole-matrix` sent whole matrices, and no masks
    unless it says so."""
    values = with_todays_keys(values)
    if isinstance(pac := values.get("fedpac"), Mapping) and "head-lr" not in pac:
        # 2e3a025 trained the head at the rate of the rest.
        values["fedpac"] = {**pac, "head-lr": (values.get("train") or {}).get("lr", 0.01)}
    privacy, method = dict(values.get("privacy") or {}), values.get("method")
    if "whole-matrix" not in privacy:
        has_matrix = (
            isinstance(method, str) and method in METHODS and traits_of(method).shares_matrix
        )
        is_exact = has_matrix and privacy.get("epsilon") is None
        privacy = {"secure-sum": False, "whole-matrix": is_exact} | privacy
    return {**values, "privacy": privacy}


def stored_policy(rules: object) -> object:
    """A site without one has the defaults."""
    if not isinstance(rules, Mapping):
        return {} if rules is None else rules
    return {k: v for k, v in rules.items() if str(k).replace("_", "-") not in RETIRED_RULES}
