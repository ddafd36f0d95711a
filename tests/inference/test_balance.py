"""The effect of `balance` on a filtered graph."""

import aggnn


def test_balance_changes_predicates_but_preserves_pairs_and_scores(owl_run, shapes_directory):
    image, boxes = min(shapes_directory.glob("test/*.png")), [[10, 10, 50, 50], [60, 12, 100, 52], [12, 60, 48, 96]]
    unbalanced, balanced = (aggnn.load(owl_run, balance=balance).predict(image, boxes).relations for balance in (0, 1))
    assert [(r.subject, r.object, r.score) for r in balanced] == [(r.subject, r.object, r.score) for r in unbalanced]
    assert [r.predicate for r in balanced] != [r.predicate for r in unbalanced]
