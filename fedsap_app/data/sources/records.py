"""Finding the rows of a table in the forms that JSON files of labels take."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Record = dict[str, Any]


def records_in(content: Any, is_image: Callable[[str], bool]) -> list[Record]:
    """Empty if the form is not known."""
    if isinstance(content, list):
        if all(isinstance(item, str) for item in content):
            return [{"path": item} for item in content]
        if all(isinstance(item, list) and len(item) == 2 for item in content):
            return [{"path": path, "label": label} for path, label in content]
        return content if all(isinstance(item, dict) for item in content) else []
    if not isinstance(content, dict) or not content:
        return []
    with suppress(KeyError, TypeError):
        return _coco(content)
    values = list(content.values())
    lists = [value for value in values if isinstance(value, list) and value]
    if not lists or all(map(is_image, content)):  # By image.
        rows = (value if isinstance(value, dict) else {"label": value} for value in values)
        return [{"path": name} | row for name, row in zip(content, rows, strict=True)]
    if len(lists) == len(values) and all(isinstance(each[0], str) for each in lists):  # By class.
        return [
            {"path": name, "label": label} for label, names in content.items() for name in names
        ]
    return records_in(max(lists, key=len), is_image)


def _coco(content: Record) -> list[Record]:
    names, labels = {kind["id"]: kind["name"] for kind in content["categories"]}, defaultdict(set)
    for note in content["annotations"]:
        labels[note["image_id"]].add(names[note["category_id"]])
    return [image | {"label": sorted(labels[image["id"]])} for image in content["images"]]
