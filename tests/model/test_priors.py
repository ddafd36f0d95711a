"""Label statistics and the priors that derive from them."""

from collections import Counter
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aggnn.data.statistics import compute_statistics
from aggnn.model.priors import Priors
from aggnn.training.pair_sampling import count_image_triplets
from tests.model.factories import VOCABULARY, make_random_graph

GRAPHS = [make_random_graph(seed, 6) for seed in range(40)]
PRIORS = Priors(compute_statistics(GRAPHS, VOCABULARY), 5)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 7)), min_size=1, max_size=5))
def test_statistics_match_naive_counts(images):
    graphs = [make_random_graph(seed, box_count) for seed, box_count in images]
    pairs, related, triplets = torch.zeros(6, 6), torch.zeros(6, 6), Counter()
    for graph in graphs:
        for s, o in permutations(range(len(graph.labels)), 2):
            predicates = [p for a, p, b in graph.relations if (a, b) == (s, o)]
            pairs[graph.labels[s], graph.labels[o]] += 1
            related[graph.labels[s], graph.labels[o]] += bool(predicates)
            triplets.update((graph.labels[s] * 6 + graph.labels[o]) * 5 + p for p in predicates)
    statistics = compute_statistics(graphs, VOCABULARY)
    assert torch.equal(statistics.pairs, pairs)
    assert torch.equal(statistics.related, related)
    assert dict(zip(statistics.triplets.tolist(), statistics.triplet_counts.tolist(), strict=True)) == triplets


def test_priors_converge_to_empirical_frequencies():
    statistics = compute_statistics(GRAPHS * 500, VOCABULARY)
    priors, a, b = Priors(statistics, 5), torch.tensor([1]), torch.tensor([2])
    predicates = [p for g in GRAPHS for s, p, o in g.relations if (g.labels[s], g.labels[o]) == (1, 2)]
    unrelated = (statistics.pairs - statistics.related)[1, 2] / 500
    counts = torch.tensor([unrelated, *map(predicates.count, range(1, 5))])
    torch.testing.assert_close(priors.compute_log_frequency(a, b)[0].exp(), counts / counts.sum(), atol=2e-3, rtol=0)
    assert abs(priors.compute_related_fraction(a, b) - statistics.related[1, 2] / statistics.pairs[1, 2]) < 1e-3


def test_unseen_labels_have_a_finite_distribution():
    labels = torch.cartesian_prod(torch.arange(6), torch.arange(6))
    frequency = PRIORS.compute_log_frequency(*labels.T)
    assert frequency.isfinite().all()
    torch.testing.assert_close(frequency.exp().sum(1), torch.ones(36))


def test_balance_boosts_rare_but_not_unseen_predicates():
    logits = torch.zeros(1, 5)
    unbalanced, balanced = (PRIORS.compute_predicate_probabilities(logits, balance)[0] for balance in (0, 1))
    counts = Counter(p for graph in GRAPHS for s, p, o in graph.relations if s != o)
    torch.testing.assert_close(unbalanced, torch.full((4,), 0.2))
    torch.testing.assert_close(balanced.sum(), unbalanced.sum())
    assert balanced[0] / balanced[1] == pytest.approx(counts[2] / counts[1])
    assert balanced[3] == balanced.min()


@given(st.integers(0, 99), st.integers(2, 8))
def test_subtracting_own_counts_equals_leaving_the_image_out(seed, box_count):
    graph = make_random_graph(100 + seed, box_count)
    with_image, without_image = (
        Priors(compute_statistics(graphs, VOCABULARY), 5) for graphs in ([*GRAPHS, graph], GRAPHS)
    )
    for name in (
        "overall",
        "by_subject",
        "by_object",
    ):  # the marginals include the image, whose effect on them is small
        setattr(without_image, name, getattr(with_image, name))
    labels = torch.cartesian_prod(torch.arange(6), torch.arange(6))
    own_counts = torch.from_numpy(count_image_triplets(graph, labels.numpy(), 5))
    label_pairs = labels, labels.flip(1)
    torch.testing.assert_close(
        with_image.compute_frequency(*label_pairs, own_counts), without_image.compute_frequency(*label_pairs)
    )


def test_profiles_are_zero_for_unseen_labels_and_swap_with_the_pair():
    labels = torch.tensor([[0, 0], [1, 2], [2, 1]])  # the background label has no counts
    unseen, forward, backward = PRIORS.compute_profiles(labels, PRIORS.compute_frequency(labels, labels.flip(1))).view(
        3, 4, 4
    )
    torch.testing.assert_close(unseen, torch.zeros(4, 4))
    torch.testing.assert_close(forward[2:], backward[2:].flip(0))
    assert not torch.allclose(forward[2], forward[3])
