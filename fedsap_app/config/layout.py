"""The spelling of `data.layout`: a name, or a pattern such as `{site}/{label}/{group}`."""

import re

from fedsap_app.common.errors import suggest

NAMED = ("auto", "class", "site-class")
FIELDS = ("site", "label", "group", "split")
FIELD = re.compile(r"\{([^{}]*)\}")
MOST_WILDCARDS = 6  # In one name. More could take very long to match.


def check_layout(layout: str) -> str:
    if layout in NAMED:
        return layout
    fields = FIELD.findall(layout)
    for field in set(fields) - set(FIELDS):
        raise ValueError(f"data.layout has no field {{{field}}}. {suggest(field, FIELDS)}")
    names = layout.replace("\\", "/").strip("/").split("/")
    is_crowded = any(len(re.findall(r"[{*]", name)) > MOST_WILDCARDS for name in names)
    if not fields or is_crowded or names.count("**") > 2 or {"{", "}"} & set(FIELD.sub("", layout)):
        raise ValueError(
            f"data.layout={layout} is not valid. Write class, site-class, or a pattern such as "
            "'{site}/{label}/{group}'."
        )
    return "/".join(names).removeprefix("./")
