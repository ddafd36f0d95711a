import tracemalloc

import pytest
from hypothesis import given

from aggnn.evaluation.error_analysis import ErrorAnalysis, Outcome, compare_graphs
from aggnn.evaluation.recall import Scorer
from tests.scoring.graphs import BOXES, VOCABULARY, generate_graph_pairs, make_ground_truth, make_scored_graph

WEARING = make_ground_truth([[0, 1, 1]])
SHIFTED_BOXES = [BOXES[0], [150, 0, 169, 19], BOXES[2]]


def make_ranked_graph(rank, relation):
    """Make a prediction in which `rank` relations between other objects precede `relation`."""
    relations = [[2, 3, 3 + index] for index in range(rank)] + [relation]
    return make_scored_graph(relations, boxes=BOXES + BOXES[2:] * rank, labels=[1, 2, 3] + [3] * rank)


def analyze_errors(*images):
    analysis = ErrorAnalysis()
    for image in images:
        analysis.add_image(*image)
    return analysis


@pytest.mark.parametrize(
    ("predicted", "outcome"),
    [
        (make_scored_graph([], boxes=[], labels=[]), Outcome.OBJECT_NOT_FOUND),
        (make_scored_graph([[0, 1, 1]], boxes=SHIFTED_BOXES), Outcome.OBJECT_NOT_FOUND),
        (make_scored_graph([[0, 2, 1]], boxes=SHIFTED_BOXES, labels=(3, 2, 3)), Outcome.OBJECT_NOT_FOUND),
        (make_scored_graph([[0, 1, 1]], labels=(1, 3, 3)), Outcome.WRONG_LABEL),
        (make_scored_graph([[0, 2, 1]], labels=(0, 2, 3)), Outcome.WRONG_LABEL),
        (make_scored_graph([]), Outcome.RANKED_TOO_LOW),
        (make_scored_graph([[1, 1, 0]]), Outcome.RANKED_TOO_LOW),
        (make_ranked_graph(50, [0, 1, 1]), Outcome.RANKED_TOO_LOW),
        (make_ranked_graph(50, [0, 2, 1]), Outcome.RANKED_TOO_LOW),
        (make_ranked_graph(49, [0, 2, 1]), Outcome.WRONG_PREDICATE),
        (make_scored_graph([[0, 2, 1], [0, 1, 1]]), Outcome.WRONG_PREDICATE),
        (make_scored_graph([[0, 0, 1]]), Outcome.WRONG_PREDICATE),
        (make_ranked_graph(49, [0, 1, 1]), Outcome.RECALLED),
        (make_scored_graph([[0, 2, 1], [0, 1, 2]], boxes=[*BOXES[:2], BOXES[1]], labels=(1, 2, 2)), Outcome.RECALLED),
    ],
)
def test_outcome_is_first_failed_check(predicted, outcome):
    assert compare_graphs(WEARING, predicted).outcomes.tolist() == [outcome]


@given(generate_graph_pairs())
def test_outcomes_cover_all_relations_and_match_recall(images):
    images = [*images, (WEARING, None), (make_ground_truth([]), make_scored_graph([[0, 1, 1]]))]
    scorer, analysis = Scorer(VOCABULARY, []), analyze_errors(*images)
    for image in images:
        scorer.add_image(*image)
    assert analysis.compute_percentages()[Outcome.RECALLED] == pytest.approx(scorer.compute_metrics()["R@50"])
    assert analysis.outcome_counts.sum() == sum(len(expected.relations) for expected, _ in images)
    assert analysis.predicate_confusions.total() == analysis.outcome_counts[Outcome.WRONG_PREDICATE]
    assert all(expected != actual for expected, actual in [*analysis.label_confusions, *analysis.predicate_confusions])


def test_confusions_count_each_related_object_once():
    analysis = analyze_errors(
        (make_ground_truth([[0, 1, 1], [1, 2, 0]]), make_scored_graph([], labels=(1, 3, 1))),
        (WEARING, make_scored_graph([], boxes=[*BOXES[:2], [21, 0, 39, 19]], labels=(1, 0, 3))),
        (WEARING, make_scored_graph([[0, 2, 1], [0, 3, 1]], scores=[0.1, 0.2])),
    )
    assert (analysis.label_confusions, analysis.predicate_confusions) == ({(2, 3): 1, (2, 0): 1}, {(1, 3): 1})
    assert analysis.outcome_counts.tolist() == [0, 3, 0, 1, 0]
    assert analysis.compute_percentages() == pytest.approx([0, 200 / 3, 0, 100 / 3, 0])


def test_worst_images_are_sorted_by_recall_then_miss_count():
    counts = [(1, 0), (1, 9), (0, 1), (0, 3), (3, 1), (1, 1), (2, 2), (4, 1)]
    images = [
        (
            make_ground_truth([[0, 1, 1]] * hits + [[0, 2, 2]] * misses, image=f"{hits}+{misses}"),
            make_scored_graph([[0, 1, 1]]),
        )
        for hits, misses in counts
    ]
    for order in (images, images[::-1]):
        worst = analyze_errors(*order, (WEARING, None)).worst_images
        assert [image.ground_truth.image for image in worst] == ["0+3", "0+1", "1+9", "2+2", "1+1", "3+1"]


def test_memory_is_independent_of_image_count():
    def measure_memory(image_count):
        tracemalloc.start()
        try:
            analysis = ErrorAnalysis()
            for _ in range(image_count):
                analysis.add_image(WEARING, make_scored_graph([[0, 2, 1]] * 100))
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    assert (measure_memory(520) - measure_memory(20)) / 500 < 100  # one image's relations take 2,800 bytes
