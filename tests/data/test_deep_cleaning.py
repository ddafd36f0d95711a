import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aggnn.data.vg.cleaning import DROPPED_INDEX
from aggnn.data.vg.deep_cleaning import map_to_most_frequent_form, map_verbs_to_gerunds, unify_part_relations


@pytest.mark.parametrize(
    ("verb", "gerund"),
    [
        ("wears", "wearing"),
        ("wear", "wearing"),
        ("rides", "riding"),
        ("carries", "carrying"),
        ("watches", "watching"),
        ("sits on", "sitting on"),
        ("lies on", "lying on"),
        ("lays on", "laying on"),
        ("stands in front of", "standing in front of"),
    ],
)
def test_verb_maps_to_gerund_only_if_both_occur(verb, gerund):
    assert map_verbs_to_gerunds({verb, gerund, "on"}) == {verb: gerund}
    assert map_verbs_to_gerunds({verb, "on"}) == {}


@pytest.mark.parametrize(
    "predicates",
    [
        ("worn by", "wearing by"),  # the passive voice swaps subject and object
        ("covered in", "covering in"),
        ("parked on", "parking on"),
        ("sits on", "sitting in"),
        ("has", "have", "having"),
        ("is", "being"),
        ("near", "nearing"),
        ("past", "pasting"),
        ("close to", "closing to"),
        ("cover of", "covering of"),
        ("on", "owning"),
    ],
)
def test_non_action_predicates_are_unchanged(predicates):
    assert map_verbs_to_gerunds(set(predicates)) == {}


@pytest.mark.parametrize(
    ("singular", "plural"),
    [
        ("wheel", "wheels"),
        ("man", "men"),
        ("leaf", "leaves"),
        ("foot", "feet"),
        ("bus", "buses"),
        ("child", "children"),
        ("ski", "skis"),
        ("tv", "tvs"),
        ("wine glass", "wine glasses"),
        ("piece of paper", "pieces of paper"),
    ],
)
def test_noun_maps_to_most_frequent_form(singular, plural):
    assert map_to_most_frequent_form({singular: 5, plural: 2}) == {plural: singular}
    assert map_to_most_frequent_form({singular: 2, plural: 5}) == {singular: plural}
    assert map_to_most_frequent_form({singular: 2, plural: 2}) == {plural: singular}
    assert map_to_most_frequent_form({plural: 2}) == {}


@pytest.mark.parametrize(
    "names",
    [
        ("glass", "glasses"),
        ("short", "shorts"),
        ("wood", "woods"),
        ("cloth", "clothes"),
        ("sky", "skis"),
        ("bras", "brass"),
    ],
)
def test_distinct_plurals_are_unchanged(names):
    assert map_to_most_frequent_form(dict(zip(names, (5, 2), strict=True)) | {"sheep": 3}) == {}
    assert map_to_most_frequent_form(dict(zip(names, (2, 5), strict=True))) == {}


def test_resolves_ambiguous_and_double_plurals():
    assert map_to_most_frequent_form({"leaf": 5, "leave": 1, "leaves": 9}) == {"leaf": "leaves"}
    assert map_to_most_frequent_form({"man": 9, "men": 5, "mens": 1}) == {"men": "man", "mens": "man"}


words = st.sampled_from(
    ["a", "i", "s", "we", "it", "they", "of", "in", "to", "de", "la", "per", "degree", "general", "2"]
)
phrases = st.lists(words | st.text("aeiosy", max_size=3), min_size=1, max_size=4).map(" ".join) | st.text(max_size=5)


@settings(max_examples=100)
@given(st.dictionaries(phrases, st.integers(1, 5), max_size=30))
def test_name_mappings_are_idempotent(counts):
    for renamed in (map_verbs_to_gerunds(counts), map_to_most_frequent_form(counts)):
        assert set(renamed.values()) <= counts.keys() - renamed.keys()


def unify_relations(*images):
    """Apply `unify_part_relations` to `images`, lists of "subject predicate object" with one box per endpoint."""
    subjects, relation_words, objects = zip(*(text.split() for image in images for text in image), strict=True)
    names, predicates = subjects + objects, sorted(set(relation_words))
    relations = np.array(
        [(i, predicates.index(word), len(relation_words) + i) for i, word in enumerate(relation_words)]
    )
    image_indices = np.repeat(range(len(images)), list(map(len, images)))
    result = unify_part_relations(relations, image_indices, np.unique(names, return_inverse=True)[1], predicates)
    texts = iter(f"{names[s]} {predicates[p]} {names[o]}" for s, p, o in result)
    return [[next(texts) for _ in image] for image in images]


def test_part_relations_use_most_frequent_predicate_per_image():
    assert unify_relations(
        ["cat has eye", "cat has tail", "ear of cat", "tail on cat"],
        ["cat has eye", "ear of cat", "tail of cat", "cat near dog"],
        ["cat has eye", "ear on cat", "tail on cat"],
    ) == [
        ["cat has eye", "cat has tail", "cat has ear", "cat has tail"],
        ["eye of cat", "ear of cat", "tail of cat", "cat near dog"],
        ["eye on cat", "ear on cat", "tail on cat"],
    ]


def test_non_part_relations_are_unchanged():
    images = [["man on horse", "man has hat", "man has horse", "horse has tail"]]
    assert unify_relations(*images) == images


def test_single_outlier_does_not_create_part_relation():
    images = [["man on horse", "man has hat", "horse has tail"]] * 20 + [["horse has man"]]
    assert unify_relations(*images) == images


def test_global_frequency_breaks_ties():
    assert unify_relations(["cat has eye", "ear of cat"], ["leg of dog"])[0] == ["eye of cat", "ear of cat"]
    assert unify_relations(["cat has eye", "ear of cat"], ["dog has leg"])[0] == ["cat has eye", "cat has ear"]


def test_relation_with_dropped_endpoint_is_counted_but_unchanged():
    relations = np.array([[0, 0, 1], [DROPPED_INDEX, 1, 0], [DROPPED_INDEX, 1, 0]])
    result = unify_part_relations(relations, np.zeros(3, np.int64), np.array([0, 1]), ["has", "of"])
    assert result.tolist() == [[1, 1, 0], [DROPPED_INDEX, 1, 0], [DROPPED_INDEX, 1, 0]]
