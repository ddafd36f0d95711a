import json
import os
import pickle

import networkx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from aggnn.data.graph import GraphIndexer
from aggnn.evaluation.predictions import open_writer, read_predictions
from aggnn.structures.prediction import to_prediction
from tests.scoring.graphs import BOXES, VOCABULARY, make_scored_graph


def test_prediction_converts_to_json_text_and_networkx():
    graph = make_scored_graph(
        [[2, 3, 0], [0, 2, 1], [0, 1, 1]], [0.3, 0.1, 0.64], labels=(1, 2, 1), object_scores=[0.91, 0.8, 1]
    )
    prediction = to_prediction("é.jpg", (200, 150), graph, VOCABULARY)
    line = json.loads(prediction.to_json())
    assert list(line) == ["image", "width", "height", "objects", "relations"]
    assert (line["image"], line["width"], line["height"]) == ("é.jpg", 200, 150)
    assert line["objects"][0] == {"label": "person", "score": 0.91, "box": BOXES[0]}
    assert line["relations"][0] == {"subject": 0, "predicate": "wearing", "object": 1, "score": 0.64}
    assert [relation["score"] for relation in line["relations"]] == [0.64, 0.3, 0.1]
    assert str(prediction).splitlines()[-3:] == [
        "Relations and scores:",
        "  person 1 -wearing-> hat 1 0.64",
        "  person 2 -near-> person 1 0.30",
    ]
    assert "  person 1 ({}, {}, {}, {}) 0.91".format(*BOXES[0]) in str(prediction).splitlines()
    network = prediction.to_networkx()
    assert network.nodes[1]["label"] == "hat" and [e["predicate"] for e in network[0][1].values()] == ["wearing", "on"]


def test_empty_prediction_escapes_non_utf8_image_name():
    prediction = to_prediction(
        os.fsdecode(b"caf\xe9.jpg"), (1, 1), make_scored_graph([], boxes=[], labels=[]), VOCABULARY
    )
    assert json.loads(prediction.to_json())["image"] == "caf\\udce9.jpg"
    assert str(prediction) == "caf\\udce9.jpg, 1 x 1 pixels\nNo objects\nNo relations"


@given(st.lists(st.floats(0, 2**14, width=32), min_size=12, max_size=12))
def test_json_round_trip_is_bit_exact(tmp_path_factory, values):
    graph = make_scored_graph([[0, 1, 1]] * 12, sorted(values, reverse=True), boxes=sorted(values))
    path = tmp_path_factory.getbasetemp() / "saved.jsonl"
    with open_writer(path, VOCABULARY) as write_prediction:
        write_prediction("a", (9, 9), graph)
    [(_, _, record)] = read_predictions(path)
    loaded = GraphIndexer(VOCABULARY).to_scored_graph("", record.objects, record.relations)
    for name in ("boxes", "labels", "object_scores", "relations", "relation_scores"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(graph, name), strict=True)


def test_networkx_graph_keeps_its_boxes_and_writes_graphml(tmp_path):
    prediction = to_prediction(
        os.fsdecode(b"caf\xe9.jpg"), (200, 150), make_scored_graph([[0, 1, 1]], [0.5]), VOCABULARY
    )
    original = prediction.to_networkx()
    assert isinstance(original, networkx.MultiDiGraph)
    for graph in (original, original.copy(), original.reverse().reverse(), pickle.loads(pickle.dumps(original))):
        assert networkx.get_node_attributes(graph, "box")[1] == dict(graph.nodes[1])["box"] == tuple(BOXES[1])
        networkx.write_graphml(graph, tmp_path / "graph.graphml")
        networkx.write_gexf(graph, tmp_path / "graph.gexf")
        loaded = networkx.read_graphml(tmp_path / "graph.graphml", int)
        assert [loaded.nodes[1][name] for name in ("label", "x1", "y1", "x2", "y2")] == ["hat", *BOXES[1]]
        assert (loaded[0][1]["predicate"], loaded[0][1]["score"]) == ("wearing", 0.5)
