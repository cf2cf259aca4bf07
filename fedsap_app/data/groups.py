"""Which images count as one: those of a named group, such as a patient's, and copies."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from fedsap_app.common.errors import InputError, listing
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.copies import find_copies
from fedsap_app.data.dataset import NO_LABEL, Dataset, Indices, Pixels, Texts

# A picture in more named groups than this is a blank slice or a placeholder, and joins none.
MOST_GROUPS_JOINED = 3


def copy_sets(digests: Sequence[str] | Texts, thumbnails: Callable[[Indices], Pixels]) -> Indices:
    """For each image, a number that its copies share. `thumbnails` gives those of some rows."""
    contents, firsts, places = np.unique(digests, return_index=True, return_inverse=True)
    cache, key = BlobCache("checked-copy-sets"), hashlib.sha256(contents.tobytes()).hexdigest()
    for _, value in cache.find([key]):
        return np.frombuffer(value, np.intp)[places]
    sets = find_copies(thumbnails(firsts))
    cache.store({key: sets.tobytes()})
    return sets[places]


def check_one_label_each(dataset: Dataset, source: str) -> None:
    """For `data.unit=group`. Of several labels, a group has all that any of its images has."""
    if dataset.group_names is None or not (dataset.group_names != "").any():
        raise InputError(
            f"data.unit=group, but {source} names no groups. Give a table with a group column, or "
            "put each group's images in a folder of their own inside the class's."
        )
    is_named = (dataset.labels != NO_LABEL) & (dataset.group_names != "")
    pairs = np.unique(np.column_stack([dataset.named_groups, dataset.labels])[is_named], axis=0)
    mixed = np.flatnonzero(np.bincount(pairs[:, 0]) > 1)
    if len(mixed) and dataset.marks is None:
        rows = dataset.named_groups == mixed[0]
        classes = np.array(list(dataset.classes.values()))[dataset.labels[rows & is_named]]
        raise InputError(
            f"data.unit=group needs one label for each group, but {len(mixed)} have several, such "
            f"as {dataset.group_names[rows][0]} ({listing(np.unique(classes))}). Give every image "
            "its group's label, or choose a finer column with data.columns.group."
        )


def join_groups(names: Texts, sites: Texts, copies: Indices) -> Indices:
    """Each image's group. A name holds within its site, and copies join across sites too."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count, is_named = len(copies), names != ""
    if not is_named.any():
        return copies
    named = np.unique(np.column_stack([sites, names]), axis=0, return_inverse=True)[1].ravel()
    starts = np.where(is_named, count + named, copies)
    meetings = np.unique(np.column_stack([copies, named])[is_named], axis=0)
    joins = np.bincount(meetings[:, 0], minlength=count)[copies] <= MOST_GROUPS_JOINED
    links = coo_array((np.ones(joins.sum()), (starts[joins], copies[joins])), (2 * count,) * 2)
    groups: Indices = connected_components(links, directed=False)[1][starts].astype(np.intp)
    return groups
