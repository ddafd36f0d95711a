"""The rules that are learned from co-annotated relations, on a vocabulary whose names mean nothing."""

from itertools import product

import numpy as np
import pytest
import torch

from aggnn.data.relation_counts import RelationCounts, count_relations
from aggnn.data.statistics import compute_statistics
from aggnn.inference.graph_filter import GraphFilter
from aggnn.model.priors import Priors
from aggnn.model.relation_rules import RelationRules
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph, Vocabulary
from tests.model.factories import VOCABULARY as RANDOM_VOCABULARY
from tests.model.factories import make_random_graph

PERSON, HAT, HORSE, TABLE, CUP, CHILD = range(1, 7)
ON, WEAR, RIDE, SEE, FEED = range(1, 6)
VOCABULARY = Vocabulary(("-", *"abcdef"), ("-", *"vwxyz"))


def make_graph(labels, relations):
    return SceneGraph("", np.zeros((len(labels), 4), np.float32), np.array(labels), np.array(relations))


@pytest.fixture(scope="module")
def rules():
    graphs = [make_graph([PERSON, HAT, PERSON], [[0, WEAR, 1], [1, ON, 0]])] * 150
    graphs += [make_graph([CUP, CUP, HAT, TABLE], [[0, ON, 3], [1, ON, 3], [2, ON, 3]])] * 60
    graphs += [make_graph([PERSON, PERSON, HORSE], [[0, RIDE, 2], [0, ON, 2], [1, RIDE, 2]])] * 30
    graphs += [make_graph([PERSON, HORSE], [[0, FEED, 1], [1, SEE, 0]])] * 3
    graphs += [make_graph([PERSON, PERSON], [[0, p, 1], [1, p, 0]]) for p in (SEE, FEED)] * 30
    graphs += [make_graph([PERSON, PERSON, PERSON], [[0, p, 1], [2, p, 1]]) for p in (SEE, FEED)] * 250
    result = RelationRules(len(VOCABULARY.classes), len(VOCABULARY.predicates), tail_boost=0.01)
    counts = RelationCounts(*map(torch.from_numpy, count_relations(graphs, VOCABULARY)))
    result.add_counts(counts, Priors(compute_statistics(graphs, VOCABULARY), len(VOCABULARY.predicates)))
    return result


def test_counts_match_brute_force():
    graphs = [make_random_graph(seed, seed % 6 + 1) for seed in range(20)]
    counts = count_relations(graphs, RANDOM_VOCABULARY)
    expected = RelationCounts(*map(np.zeros_like, counts))
    for graph in graphs:
        triplets = {(s, p, o) for s, p, o in graph.relations.tolist() if s != o}
        for (s, p, o), (t, q, u) in product(triplets, repeat=2):
            expected.same_pair[p, q] += (s, o) == (t, u)
            expected.opposite_pair[p, q] += (s, o) == (u, t)
        for p, o in {triplet[1:] for triplet in triplets}:
            first, *others = (s for s, *rest in triplets if rest == [p, o])
            expected.subjects[:, p] += bool(others) or (graph.labels == graph.labels[first]).sum() > 1, bool(others)
        edges = {edge for s, _, o in triplets for edge in ((s, o), (o, s))}
        for node, label in {(a, graph.labels[b]) for a, b in edges}:
            partner_count = sum(a == node and graph.labels[b] == label for a, b in edges)
            expected.partners[:, graph.labels[node], label] += (graph.labels == label).sum() > 1, partner_count > 1
    expected.rates[:] = expected.same_pair.diagonal(), [expected.same_pair.trace()] * 5
    for actual, array in zip(counts, expected, strict=True):
        np.testing.assert_array_equal(actual, array)


@pytest.mark.parametrize(("ride_probability", "expected"), [(0.05, RIDE), (0.005, ON)])
def test_specific_predicate_wins_only_with_evidence(rules, ride_probability, expected):
    assert rules.implies.nonzero().tolist() == [[RIDE - 1, ON - 1]]
    probabilities = torch.tensor([[0.2, 0.5, 0.01, ride_probability, 0.01, 0.01]])
    assert rules.adjust_logits(probabilities.log())[0, 1:].argmax() + 1 == expected


@pytest.mark.parametrize(
    ("labels", "relations", "expected_rows"),
    [
        ([PERSON, HAT], [[0, WEAR, 1], [1, ON, 0]], [0]),
        ([PERSON, HORSE], [[0, FEED, 1], [1, SEE, 0]], [0, 1]),
        ([PERSON, PERSON], [[0, SEE, 1], [1, SEE, 0]], [0]),
        ([PERSON, CHILD, HAT], [[0, WEAR, 2], [1, WEAR, 2]], [0]),
        ([PERSON, PERSON, HAT], [[0, WEAR, 2], [2, ON, 1]], [0]),
        ([PERSON, PERSON, HORSE], [[0, RIDE, 2], [1, RIDE, 2]], [0, 1]),
        ([HAT, HAT, PERSON], [[2, WEAR, 0], [2, WEAR, 1]], [0, 1]),
        ([PERSON, PERSON, 9], [[0, 9, 2], [1, 9, 2], [2, ON, 0]], [0, 1]),
    ],
    ids=[
        "inverse",
        "independent",
        "symmetric",
        "one wearer",
        "one partner",
        "two riders",
        "no evidence",
        "novel names",
    ],
)
def test_filter_states_each_fact_once(rules, labels, relations, expected_rows):
    scores = np.linspace(0.9, 0.5, len(relations), dtype=np.float32)
    graph = ScoredGraph(np.zeros((len(labels), 4)), np.array(labels), np.ones(len(labels)), np.array(relations), scores)
    clutter_rules = rules.build_clutter_rules()
    assert GraphFilter()(graph, 0.1, False, clutter_rules).relations.tolist() == [relations[i] for i in expected_rows]
    assert GraphFilter(all=True)(graph, 0.1, False, clutter_rules).relations.tolist() == relations
