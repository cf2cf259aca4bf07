"""Which images count as one: those of a named group, such as a patient's, and copies.

A copy shows the same picture: saved again, resized, turned, or a moment later. Images are copies if
their fine detail matches once they are aligned, and matches far better than it does with any other
image. The second condition keeps apart the many photographs of one product on a line, which all
match about equally well.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image
from threadpoolctl import threadpool_limits

from fedsap_app.common.errors import InputError, listing
from fedsap_app.common.machine import count_cores
from fedsap_app.data.cache import BlobCache
from fedsap_app.data.table import NO_LABEL, Flags, ImageTable, Indices, Pixels, Texts

SIDE = 32  # Of a thumbnail.
SHIFT = 4  # The most that a copy may have moved, in a thumbnail's pixels.
WAVES = 10  # The most that a signature counts across a thumbnail.
NEIGHBOURS = 40  # The similar images that each one is compared with.
SCREENED = 3  # An image that matches none of this many is compared with no more.
LARGEST_SET = 30  # More images than this show a scene that recurs, and are not a burst.
LARGEST_SHARE = 0.2  # So do more than this share of all: that is how a class looks.
MISMATCH_LIMIT = 0.2
MISMATCH_FLOOR = 0.005  # What compression alone can cause.
GAP = 5.0  # How many times worse than its copies any other image must match.
FAINT = 2.0  # Grey levels of detail, under which nothing can be recognised.
TREES, TREES_IF_TURNED, LEAF, BATCH = 8, 3, 1024, 2048
RADII, RING_WAVES, TURNS = np.arange(3.0, 14.0, 1.5), 16, 256

Floats = NDArray[np.float32]
Waves = NDArray[np.complex64]
Mismatches = Callable[[Indices, Indices], Floats]
# A picture in more named groups than this is a blank slice or a placeholder, and joins none.
MOST_GROUPS_JOINED = 3


def thumbnail(image: Image.Image) -> Pixels:
    """Return a small grey copy. It is blank for an image so small that different ones can match."""
    if min(image.size) < SIDE // 2:
        return np.zeros((SIDE, SIDE), np.uint8)
    return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def find_copies(thumbnails: Pixels, turned: bool = True) -> Indices:
    """Number the grey `thumbnails` [images, SIDE, SIDE], so that copies share a number.

    With `turned`, a second search finds those that are mirrored, or turned by any angle.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    details = np.concatenate([_detail(batch).std((1, 2)) for batch in _batches(thumbnails)])
    usable = np.flatnonzero(details > FAINT)
    count = len(thumbnails)
    if len(usable) <= SCREENED:
        return np.arange(count)
    signatures = np.concatenate([_signature(batch) for batch in _batches(thumbnails)])
    shifted = partial(_mismatches, thumbnails, lambda a, b: _mismatch(_detail(a), _detail(b)))
    sets = _sets(count, *_candidates(signatures, usable, shifted, TREES), shifted)
    # One image stands for each set, so that its copies do not hide the gap to a turned one.
    usable = usable[np.unique(sets[usable], return_index=True)[1]]
    if not turned or len(usable) <= SCREENED:
        return sets
    others = _turned_sets(thumbnails, usable)
    ends = np.int32(np.tile(np.arange(count), 2)), np.int32(np.concatenate([sets, others]))
    joined = connected_components(coo_array((np.ones(2 * count), ends), (count, count)))[1]
    numbers: Indices = sets[np.unique(joined, return_index=True)[1]][joined]
    return numbers


def _turned_sets(thumbnails: Pixels, usable: Indices) -> Indices:
    count = len(thumbnails)
    rings = np.concatenate([_rings(each) for each in _batches(thumbnails)])
    strengths = np.abs(rings).reshape(count, -1)  # Turning and mirroring leave these alone.
    signatures = strengths / np.linalg.norm(strengths, axis=1, keepdims=True).clip(1e-6)
    on_rings = partial(_mismatches, rings, lambda a, b: _best_turn(a, b)[0])
    rows, near = _candidates(signatures, usable, on_rings, TREES_IF_TURNED)
    sets = _sets(count, rows, near, on_rings)
    # Two photographs of one product can share their centre by chance. So look again, with shifts.
    is_found = np.bincount(sets)[sets[rows]] > 1
    thoroughly = partial(_mismatches, thumbnails, _turned_mismatch)
    return _sets(count, rows[is_found], near[is_found], thoroughly)


def _candidates(
    signatures: Floats, usable: Indices, mismatches: Mismatches, trees: int
) -> tuple[Indices, Indices]:
    """The `usable` rows that may have a copy, and for each the rows that are most like it."""
    near = usable[_neighbours(signatures[usable], trees)]
    best = mismatches(usable, near[:, :SCREENED]).min(1)
    rows, near, best = (each[best < MISMATCH_LIMIT] for each in (usable, near, best))
    # Where even the last neighbour matches about as well, there is no gap to find.
    stands_out = mismatches(rows, near[:, -1:])[:, 0] > GAP * (best + MISMATCH_FLOOR)
    return rows[stands_out], near[stands_out]


def _sets(count: int, rows: Indices, near: Indices, mismatches: Mismatches) -> Indices:
    pairs = np.column_stack([np.repeat(rows, near.shape[1]), near.ravel()]).astype(np.int32)
    return _isolated_sets(count, pairs, mismatches(rows, near).ravel())


def _isolated_sets(count: int, pairs: np.ndarray, mismatches: Floats) -> Indices:
    """Join images from the best match upwards, and keep each set that ends at a wide gap."""
    from scipy.cluster.hierarchy import DisjointSet
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    links = minimum_spanning_tree(coo_array((mismatches, pairs.T), (count, count))).tocoo()
    numbers = np.arange(count)
    sets = DisjointSet(np.unique(pairs).tolist())
    largest = min(count / 2, max(count * LARGEST_SHARE, SCREENED + 2))
    loosest: dict[int, float] = {}  # By each set's root: the worst match that holds it together.
    for mismatch, *ends in sorted(zip(links.data, links.row, links.col, strict=True)):
        for root in (sets[end] for end in ends):
            is_set = loosest.get(root, np.inf) < MISMATCH_LIMIT
            is_isolated = is_set and mismatch > GAP * (loosest[root] + MISMATCH_FLOOR)
            if is_isolated and sets.subset_size(root) <= min(LARGEST_SET, largest):
                numbers[list(sets.subset(root))] = root
        sets.merge(*ends)
        loosest[sets[ends[0]]] = mismatch
    return numbers


def _batches(thumbnails: Pixels) -> list[Pixels]:
    return np.split(thumbnails, range(BATCH, len(thumbnails), BATCH))


def _blur(width: float) -> Floats:
    """A Gaussian filter, as a matrix."""
    places = np.arange(SIDE, dtype=np.float32)
    weights = np.exp(-((places[:, None] - places) ** 2) / (2 * width**2))
    weights[weights < 1e-4] = 0  # Tiny floats are slow to multiply.
    blur: Floats = weights / weights.sum(1, keepdims=True)
    return blur


def _detail(thumbnails: Pixels) -> Floats:
    """Return the images' detail, without the lighting or what depends on how they were resized."""
    fine = _blur(0.6)
    coarse = _blur(2.0)
    grey = thumbnails.astype(np.float32)
    return fine @ grey @ fine.T - coarse @ grey @ coarse.T


def _signature(thumbnails: Pixels) -> Floats:
    """The strength of each coarse wave in the detail, as unit vectors. A shift leaves it alone."""
    from scipy.fft import rfft2

    fade = np.hanning(SIDE + 2)[1:-1].astype(np.float32) ** 0.5
    waves = np.abs(rfft2(_detail(thumbnails) * fade * fade[:, None]))
    coarse = np.roll(waves, WAVES, 1)[:, : 2 * WAVES, :WAVES].reshape(-1, 2 * WAVES**2)
    signatures: Floats = coarse / np.linalg.norm(coarse, axis=1, keepdims=True).clip(1e-6)
    return signatures


def _neighbours(signatures: Floats, trees: int) -> Indices:
    """Return each row's most similar others, the nearest first.

    Past `LEAF` rows the search is approximate: it looks only within the leaves of random trees, and
    so takes n log n steps.
    """
    count = min(NEIGHBOURS, len(signatures) - 1)
    random = np.random.default_rng(0)
    best = np.full((len(signatures), count), -1)
    cosines = np.full(best.shape, -np.inf, np.float32)

    def search(leaf: Indices) -> None:
        found = signatures[leaf] @ signatures[leaf].T
        np.fill_diagonal(found, -np.inf)
        places = np.searchsorted(leaf, best[leaf]).clip(max=len(leaf) - 1)
        rows, ranks = np.nonzero(leaf[places] == best[leaf])  # An earlier tree found these.
        found[rows, places[rows, ranks]] = -np.inf
        top = np.argpartition(found, -count)[:, -count:]
        merged = np.hstack([cosines[leaf], np.take_along_axis(found, top, 1)])
        order = np.argsort(-merged, kind="stable")[:, :count]
        best[leaf] = np.take_along_axis(np.hstack([best[leaf], leaf[top]]), order, 1)
        cosines[leaf] = np.take_along_axis(merged, order, 1)

    for _ in range(trees if len(signatures) > LEAF else 1):
        _side_by_side(search, _leaves(signatures, np.arange(len(signatures)), random))
    return best


def _leaves(signatures: Floats, rows: Indices, random: np.random.Generator) -> list[Indices]:
    if len(rows) <= LEAF:
        return [np.sort(rows)]
    first, second = signatures[random.choice(rows, 2, replace=False)]
    halves = np.array_split(rows[np.argsort(signatures[rows] @ (first - second), kind="stable")], 2)
    return [leaf for half in halves for leaf in _leaves(signatures, half, random)]


def _mismatches(
    images: np.ndarray, mismatch: Callable[[Any, Any], Floats], rows: Indices, others: Indices
) -> Floats:
    """Return the mismatch between each of `rows` and its `others` [rows, any]."""
    firsts = np.repeat(rows, others.shape[1])
    seconds = others.ravel()
    mismatches = np.empty(others.size, np.float32)

    def compare(part: slice) -> None:
        mismatches[part] = mismatch(images[firsts[part]], images[seconds[part]])

    _side_by_side(compare, (slice(start, start + 256) for start in range(0, others.size, 256)))
    return mismatches.reshape(others.shape)


def _side_by_side(work: Callable[[Any], None], parts: Iterable[Any]) -> None:
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(min(count_cores(), 8)) as threads:
        list(threads.map(work, parts))


def _mismatch(firsts: Floats, seconds: Floats) -> Floats:
    """Return the mismatch of each pair.

    That is the first image's detail that the second leaves unexplained, over what it explains,
    after the best shift by whole pixels and a least-squares fit of a slight shift, zoom and turn.
    """
    from scipy.fft import irfft2, rfft2

    count = len(firsts)
    inner = SIDE - 2 * SHIFT
    middles = firsts[:, SHIFT:-SHIFT, SHIFT:-SHIFT]
    overlaps = irfft2(rfft2(seconds) * rfft2(middles, (SIDE, SIDE)).conj())
    shifts = 2 * SHIFT + 1
    best = overlaps[:, :shifts, :shifts].reshape(count, -1).argmax(1)
    windows = sliding_window_view(seconds, (inner, inner), axis=(1, 2))
    moved = windows[np.arange(count), best // shifts, best % shifts]
    down, across = np.gradient(moved, axis=(1, 2))
    y, x = np.indices((inner, inner), np.float32) / inner - 0.5
    terms = [moved, down, across, y * down + x * across, x * down - y * across]
    basis = np.stack(terms, 1).reshape(count, len(terms), -1)
    target = middles.reshape(count, -1, 1)
    products = basis @ target
    ridge = np.eye(len(terms), dtype=np.float32)
    explained = np.linalg.solve(basis @ basis.transpose(0, 2, 1) + ridge, products) * products
    mismatch: Floats = (np.square(target).sum((1, 2)) + 2) / (explained.sum((1, 2)) + 1) - 1
    return mismatch.clip(1e-6)


def _rings(thumbnails: Pixels) -> Waves:
    """The detail along rings around the centre, as waves [images, rings, waves]."""
    waves = _detail(thumbnails).reshape(len(thumbnails), -1) @ _ring_filter()
    return waves.view(np.complex64).reshape(len(thumbnails), len(RADII), RING_WAVES)


@cache
def _ring_filter() -> Floats:
    """A matrix from pixels to those waves. A ring's mean tells little, and is left out."""
    down, across = np.indices((SIDE, SIDE)).reshape(2, -1, 1, 1) - (SIDE - 1) / 2
    places = across + 1j * down
    radii = RADII[:, None]
    weights = np.exp(-((np.abs(places) - radii) ** 2) / (2 * 0.7**2))
    weights *= radii**0.5 / weights.sum(0)  # A longer ring counts for more.
    counts = np.arange(1, RING_WAVES + 1)
    smooth = np.exp(-((0.7 * counts / radii) ** 2) / 2) * (weights > 1e-5)
    waves = weights * smooth * np.exp(-1j * counts * np.angle(places))
    return waves.astype(np.complex64).reshape(SIDE**2, -1).view(np.float32)


def _best_turn(firsts: Waves, seconds: Waves) -> tuple[Floats, Indices]:
    """The mismatch on the rings after the best turn, and that turn. Past `TURNS`, it mirrors."""
    from scipy.fft import irfft

    products = np.stack([(firsts * seconds.conj()).sum(1), (firsts * seconds).sum(1)], 1)
    overlaps = irfft(np.pad(products, [(0, 0), (0, 0), (1, 0)]), TURNS).reshape(len(firsts), -1)
    ours, theirs = (np.square(np.abs(each)).sum((1, 2)) + 1 for each in (firsts, seconds))
    mismatch = ours * theirs / np.square(overlaps.max(1) * TURNS / 2).clip(1e-6) - 1
    return mismatch.clip(1e-6), overlaps.argmax(1)


def _turned_mismatch(firsts: Pixels, seconds: Pixels) -> Floats:
    """The mismatch after the best turn, allowing for a shift as well."""
    from scipy.ndimage import map_coordinates

    on_rings, turns = _best_turn(_rings(firsts), _rings(seconds))
    numbers, down, across = np.indices(seconds.shape)
    centre = (SIDE - 1) / 2 * (1 + 1j)
    turns = turns[:, None, None]
    places = (across + 1j * down - centre) * np.exp(-2j * np.pi * turns / TURNS)
    places = np.where(turns >= TURNS, places.conj(), places) + centre
    turned = map_coordinates(_detail(seconds), [numbers, places.imag, places.real], order=1)
    return np.minimum(on_rings, _mismatch(_detail(firsts), turned))


def copy_sets(
    digests: Sequence[str] | Texts, thumbnails: Callable[[Indices], Pixels], turned: bool = True
) -> Indices:
    """Number the images, so that copies share a number. `thumbnails` gives those of some rows."""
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
    """Refuse groups that `data.unit=group` cannot give one label.

    Of several labels, a group has all that any of its images has.
    """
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
    """Return each image's group: all that its name and its copies connect it with."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(copies)
    is_named = names != ""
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
