"""The three DCVG cleaning rules (section 4.1 of the paper), restricted so that they preserve annotations' meaning."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import inflect
import numpy as np
from numpy.typing import NDArray

from aggnn.data.vg.cleaning import DROPPED_INDEX

# Words whose "-ing" form has a different meaning: "near" is not "nearing", and "past" is not "pasting".
# "has" is reserved for `unify_part_relations`.
NON_ACTION_WORDS = frozenset(
    "am are be had has have is was were "  # noqa: SIM905
    "back bottom center close corner down edge end front inside level like middle near off out outside parallel part "
    "past round side top up".split()
)
# Plurals whose meaning differs from that of their singular.
DISTINCT_PLURALS = frozenset(
    "blinds boxers braces briefs chaps checkers flats glasses goods greens grounds news overalls shades shorts "  # noqa: SIM905
    "slacks spectacles sweats tights trunks woods".split()
)
# The fraction of "has" and "of" that makes a class pair a part and a whole. In a large dataset nearly every pair has an
# erroneous "has", and one "horse has man" must not make the rider a part of the horse.
MIN_PART_FRACTION = 0.1

_INFLECT_ENGINE = inflect.engine()
_LOWERCASE_WORDS = re.compile(r"[a-z]+( [a-z]+)*")


def map_verbs_to_gerunds(predicates: Collection[str]) -> dict[str, str]:
    """Map each of `predicates` that starts with a present-tense verb to its gerund, if that is a predicate too."""
    mapping = {}
    for predicate in filter(_LOWERCASE_WORDS.fullmatch, predicates):
        verb, *rest = predicate.split()
        if verb not in NON_ACTION_WORDS and rest[:1] != ["of"]:  # the word before "of" is a noun: "cover of"
            gerund = " ".join([_INFLECT_ENGINE.present_participle(verb), *rest])
            if gerund in predicates and gerund != predicate:
                mapping[predicate] = gerund
    return mapping


def map_to_most_frequent_form(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each name in `counts` to its singular or plural, if that is more frequent. A tie selects the singular."""
    singular_by_plural = {}
    for name in sorted(filter(_LOWERCASE_WORDS.fullmatch, counts), key=lambda name: (counts[name], name)):
        plural = _INFLECT_ENGINE.plural_noun(name)
        is_already_plural = name.endswith("s") and plural == name + "s"  # "brass" is not the plural of "bras"
        if plural in counts and plural != name and plural not in DISTINCT_PLURALS and not is_already_plural:
            singular_by_plural[plural] = name  # the most frequent is assigned last: "leaves" gets "leaf", not "leave"

    plurals_by_root = defaultdict(list)  # "men" and "mens" both have the root "man"
    for name in singular_by_plural:
        chain = [name]
        while (singular := singular_by_plural.get(chain[-1], name)) not in chain:
            chain.append(singular)
        plurals_by_root[chain[-1]].append(name)
    mapping: dict[str, str] = {}
    for singular, plurals in plurals_by_root.items():
        most_frequent = max(singular, *plurals, key=counts.__getitem__)
        mapping |= {name: most_frequent for name in (singular, *plurals) if name != most_frequent}
    return mapping


def unify_part_relations(
    relations: NDArray[np.int64], images: NDArray[np.int64], labels: NDArray[np.int64], predicates: Sequence[str]
) -> NDArray[np.int64]:
    """Rewrite each part-whole relation with whichever of "has", "on" and "of" is most frequent in its image.

    Args:
        relations: [M, 3]: subject, predicate, object. An endpoint indexes `labels` or is `DROPPED_INDEX`.
        images: [M]: the image index of each relation.
        labels: [N]: the class of each box.
        predicates: The predicate names by index.
    """
    has, of, on = (predicates.index(word) if word in predicates else -1 for word in ("has", "of", "on"))
    words = np.array([has, of, on])
    words = words[np.argsort(-(relations[:, 1:2] == words).sum(0), kind="stable")]  # the global frequency breaks ties
    word_counts = np.stack([np.bincount(images, relations[:, 1] == word) for word in words], 1)

    rows = np.flatnonzero(np.isin(relations[:, 1], words) & (relations[:, ::2] != DROPPED_INDEX).all(1))
    subject, predicate, object = relations[rows].T
    part, whole = np.where(predicate == has, (object, subject), (subject, object))
    _, pair = np.unique(labels[part] * (labels.max(initial=0) + 1) + labels[whole], return_inverse=True)
    is_part = (np.bincount(pair, predicate != on) >= MIN_PART_FRACTION * np.bincount(pair))[pair]

    word = words[word_counts.argmax(1)][images[rows]]
    result = relations.copy()
    result[rows[is_part]] = np.where(word == has, (whole, word, part), (part, word, whole)).T[is_part]
    return result
