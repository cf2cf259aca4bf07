"""Which images count as one: those of a named group, such as a patient's, and copies."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.copies import find_copies
from fedsap_app.data.table import NO_LABEL, Flags, ImageTable, Indices, Pixels, Texts

# A picture in more named groups than this is a blank slice or a placeholder, and joins none.
MOST_GROUPS_JOINED = 3


def copy_sets(
    digests: Sequence[str] | Texts, thumbnails: Callable[[Indices], Pixels], turned: bool = True
) -> Indices:
    """For each image, a number that its copies share. `thumbnails` gives those of some rows."""
    contents, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
    cache = BlobCache("checked-copy-sets", is_optional=True)
    key = f"{hashlib.sha256(contents.tobytes()).hexdigest()} {turned}"
    for _, value in cache.find([key]):
        return np.frombuffer(value, np.intp)[places]
    sets = find_copies(thumbnails(firsts), turned)
    cache.store({key: sets.tobytes()})
    return sets[places]


def units_of(names: Texts, sites: Texts, refs: Texts) -> Indices:
    """A number for each named group of each site, and for each file that has no group."""
    units: Indices = np.unique(
        np.where(names == "", refs, names + "\n" + sites), return_inverse=True
    )[1]
    return units


def has_copy(images: ImageTable) -> Flags:
    """Which rows have a copy, other than within their named group."""
    rows = np.arange(len(images))
    named = len(rows) + np.unique(images.group_names, return_inverse=True)[1]
    units = np.where(images.group_names == "", rows, named)
    distinct = np.unique(images.copies * 2 * len(rows) + units) // (2 * len(rows))
    return np.bincount(distinct)[images.copies] > 1


def check_one_label_each(images: ImageTable, source: str) -> None:
    """For `data.unit=group`. Of several labels, a group has all that any of its images has."""
    if not (images.group_names != "").any():
        raise InputError(
            f"data.unit=group, but {source} names no groups. Give a table with a group column, or "
            "put each group's images in a folder of their own inside the class's."
        )
    is_named = (images.labels != NO_LABEL) & (images.group_names != "")
    pairs = np.unique(np.column_stack([images.units, images.labels])[is_named], axis=0)
    mixed = np.flatnonzero(np.bincount(pairs[:, 0]) > 1)
    if len(mixed) and images.marks is None:
        rows = images.units == mixed[0]
        classes = np.array(list(images.classes.values()))[images.labels[rows & is_named]]
        raise InputError(
            f"data.unit=group needs one label for each group, but {len(mixed)} have several, such "
            f"as {images.group_names[rows][0]} ({listing(np.unique(classes))}). Give every image "
            "its group's label, or choose a finer column with data.columns.group."
        )


def sites_count_for_themselves(names: Texts, sites: Texts, labels: Indices) -> bool:
    """Whether each site numbers its own groups: most names recur, and many with other classes."""
    held: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for name, site, label in zip(names.tolist(), sites.tolist(), labels.tolist(), strict=True):
        if name and label != NO_LABEL:
            held[name][site].add(label)
    recurring = [list(by_site.values()) for by_site in held.values() if len(by_site) > 1]
    at_odds = sum(not set.intersection(*classes) for classes in recurring)
    return 2 * len(recurring) > len(held) and 4 * at_odds > len(recurring)


def join_groups(names: Texts, copies: Indices) -> Indices:
    """Each image's group: all that its name and its copies connect it with."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, is_named = len(copies), names != ""
    if not is_named.any():
        return copies
    named = np.unique(names, return_inverse=True)[1]
    starts = np.where(is_named, count + named, copies)
    meetings = np.unique(np.column_stack([copies, named])[is_named], axis=0)
    joins = np.bincount(meetings[:, 0], minlength=count)[copies] <= MOST_GROUPS_JOINED
    ends = np.int32(starts[joins]), np.int32(copies[joins])
    links = coo_array((np.ones(joins.sum()), ends), (2 * count,) * 2)
    groups: Indices = connected_components(links, directed=False)[1][starts].astype(np.intp)
    return groups
