"""Find the photos that are edited copies or overlapping crops of one another.

An approximate nearest-neighbour search over all descriptors shortlists a few pairs for each photo,
so that time grows about linearly. `matching` then verifies each pair.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from leafspot._utils.parallel import track_progress
from leafspot.data.catalog.metadata import ImageMetadata, stack_features
from leafspot.data.duplicates import cache, matching

_TABLE_COUNT = 24
_WINDOW_RADIUS = 6  # neighbours on each side in a table's order
_MAX_VOTING_DISTANCE = 12  # of 64 bits
_MIN_VOTE_COUNT = 3
_CANDIDATE_COUNT = 3  # for each photo in each round
_MAX_SHOT_COUNT = 4  # of one scene


def find_duplicates(photos: Sequence[ImageMetadata]) -> list[tuple[int, int]]:
    """Return index pairs that connect all duplicates of each photo. The result is cached."""
    features = stack_features(photos)
    # In the order of the checksums, so that the result does not depend on file names.
    checksums, indices = np.unique(features["checksum"], return_index=True)
    key = hashlib.sha256(checksums.tobytes()).hexdigest()
    if (groups := (cache.load_arrays(key) or {}).get("groups")) is None:
        groups = _group_duplicates(features[indices], [photos[int(i)].thumbnail for i in indices])
        cache.save_arrays(key, groups=groups)
    return link_equal_keys(groups[checksums.searchsorted(features["checksum"])].tolist())


def match_fingerprints(photos: Sequence[ImageMetadata], records: np.ndarray) -> np.ndarray:
    """Return whether each photo is a duplicate of one of the fingerprint `records`."""
    features = stack_features(photos)
    is_matched = np.zeros(len(features), dtype=bool)
    if not len(features) or not len(records):
        return is_matched
    set_indices = np.repeat([0, 1], [len(records), len(features)])
    pairs = _shortlist_pairs([records, features], set_indices)
    for source, target in track_progress(pairs, len(pairs), "Comparing with training photos"):
        index = target - len(records)
        is_matched[index] = is_matched[index] or matching.is_duplicate(
            records[source], features[index], None, photos[index].thumbnail
        )
    return is_matched


def link_equal_keys(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Return index pairs that connect all equal keys, except None."""
    first_indices: dict[Hashable, int] = {}
    return [(first_indices.setdefault(k, i), i) for i, k in enumerate(keys) if k is not None]


def label_components(count: int, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return, for each of `count` nodes, the lowest index in its connected component."""
    a, b = np.array(pairs, np.int32).reshape(-1, 2).T
    graph = coo_array((np.ones(len(a)), (a, b)), shape=(count, count))
    labels = connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]


def _group_duplicates(features: np.ndarray, thumbnails: Sequence[bytes]) -> np.ndarray:
    """Return a group index for each record.

    Each round looks only outside a photo's group, so many close copies cannot hide a distant one.
    """
    groups, rejected_pairs = DisjointSet(range(len(features))), set()
    while True:
        labels = np.array([groups[index] for index in range(len(features))], np.int64)
        pairs, group_count = _shortlist_pairs([features], labels), groups.n_subsets
        for a, b in track_progress(pairs, len(pairs), "Finding duplicates"):
            if (a, b) in rejected_pairs or groups.connected(a, b):
                continue
            if matching.is_duplicate(features[a], features[b], thumbnails[a], thumbnails[b]):
                groups.merge(a, b)
            else:
                rejected_pairs.add((a, b))
        if groups.n_subsets == group_count:
            return _merge_repeated_shots(features, thumbnails, labels, pairs)


def _merge_repeated_shots(
    features: np.ndarray,
    thumbnails: Sequence[bytes],
    labels: np.ndarray,
    pairs: Sequence[tuple[int, int]],
) -> np.ndarray:
    """Merge the groups that show one scene. Content common to many groups is a background."""
    links: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for a, b in track_progress(pairs, len(pairs), "Comparing scenes"):
        relation = matching.compare_scenes(features[a], features[b], thumbnails[a], thumbnails[b])
        links[relation].append((labels[a], labels[b]))
    clusters = label_components(len(labels), links["scene"] + links["background"])
    sizes = np.bincount(clusters)[clusters]
    scenes = [(a, b) for a, b in links["scene"] if sizes[a] <= _MAX_SHOT_COUNT]
    return label_components(len(labels), scenes)[labels]


def _shortlist_pairs(
    record_sets: Sequence[np.ndarray], labels: np.ndarray
) -> list[tuple[int, int]]:
    """Return candidate pairs with different `labels`, as indices into the concatenated records.

    Each descriptor votes for the photo that holds its nearest neighbour.
    """
    rows = [
        np.hstack([records["poses"], records["keypoints"]["descriptor"]]) for records in record_sets
    ]
    photo_indices = np.repeat(
        np.arange(len(labels)), np.concatenate([(r != 0).sum(1) for r in rows])
    )
    descriptors = np.concatenate([row[row != 0] for row in rows])
    neighbours, distances = _find_nearest_neighbours(descriptors, labels[photo_indices])
    votes = np.flatnonzero(distances <= _MAX_VOTING_DISTANCE)
    keys, inverse, counts = np.unique(
        photo_indices[votes] * len(labels) + photo_indices[neighbours[votes]],
        return_inverse=True,
        return_counts=True,
    )
    scores = np.bincount(inverse, (_MAX_VOTING_DISTANCE + 2 - distances[votes]) ** 2)
    order = np.lexsort([-scores, keys // max(len(labels), 1)])
    voters, candidates = np.divmod(keys[order], len(labels))
    ranks = np.arange(len(order)) - voters.searchsorted(voters)
    is_kept = (ranks < _CANDIDATE_COUNT) & (counts[order] >= _MIN_VOTE_COUNT)
    pairs = np.sort(np.stack([voters, candidates], axis=1)[is_kept], axis=1)
    return sorted(set(map(tuple, pairs.tolist())))


def _find_nearest_neighbours(
    descriptors: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each descriptor's approximate nearest neighbour with another label, and its distance.

    Locality-sensitive hashing: sorted by a random subset of bits, close descriptors are adjacent.
    """
    best = np.full(len(descriptors), 64 << 32)  # the distance above the neighbour's index
    rng = np.random.default_rng(0)
    for table in range(_TABLE_COUNT):
        masked, shift = descriptors & rng.integers(2**64, dtype=np.uint64), table * 2 + 1
        keys = (masked << shift | masked >> (64 - shift)) >> 28 << 28
        # The index in the low bits breaks ties, several times faster than a stable argsort.
        order = np.sort(keys | np.arange(len(keys), dtype=np.uint64)).view(np.int64) & (2**28 - 1)
        sorted_descriptors, sorted_labels = descriptors[order], labels[order]
        for offset in range(1, _WINDOW_RADIUS + 1):
            distances = np.bitwise_count(sorted_descriptors[offset:] ^ sorted_descriptors[:-offset])
            is_cross_group = sorted_labels[offset:] != sorted_labels[:-offset]
            hits = np.flatnonzero((distances <= _MAX_VOTING_DISTANCE) & is_cross_group)
            a, b, costs = order[hits], order[hits + offset], distances[hits].astype(np.int64) << 32
            np.minimum.at(best, a, costs | b)
            np.minimum.at(best, b, costs | a)
    return best & 0xFFFFFFFF, best >> 32
