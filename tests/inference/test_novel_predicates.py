"""The `predicates` option, with a stub text encoder and with the real one."""

import json
import zlib

import pytest
import torch

import aggnn
from aggnn.model import novel_predicates
from aggnn.model.text_encoder import embed_names
from tests.fake_cuda_graphs import patch_cuda_graphs

BOXES, LABELS = [[5, 5, 30, 30], [60, 10, 90, 35]], ["red circle", "cat"]


@pytest.fixture
def stub_encoder(monkeypatch):
    """Embeds a name by its last word, so that "just X" is a synonym of X."""

    def embed_last_words(names):
        generators = (torch.Generator().manual_seed(zlib.crc32(name.split()[-1].encode())) for name in names)
        return torch.nn.functional.normalize(torch.stack([torch.randn(4096, generator=x) for x in generators]))

    monkeypatch.setattr(novel_predicates, "embed_names", embed_last_words)


def test_synonym_replaces_its_predicate_only_when_requested(stub_encoder, owl_run, stored_run, monkeypatch):
    predictor, image = aggnn.load(owl_run, top=1), stored_run / "photograph.png"
    (before,) = predictor.predict(image, BOXES, LABELS).relations
    synonym = f"just {before.predicate}"
    (after,) = predictor.predict(image, BOXES, LABELS, predicates=[synonym]).relations
    assert after.predicate == synonym and after.score > before.score
    assert predictor.predict(image, BOXES, LABELS).relations == [before]
    patch_cuda_graphs(monkeypatch)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the fake graphs cannot inspect packed weights
    (replayed,) = (
        aggnn.load(owl_run, precision="fp32", top=1, predicates=synonym).predict(image, BOXES, LABELS).relations
    )
    assert (replayed.predicate, replayed.score) == (synonym, pytest.approx(after.score, rel=0.02))


def test_known_predicate_is_favored_without_a_text_encoder(aggnn_command, stored_run, monkeypatch):
    def sum_scores(*options):
        result = aggnn_command("predict", stored_run, stored_run / "photograph.png", "--all", "--top", 9999, *options)
        relations = json.loads(result.out)["relations"]
        return [sum(x["score"] for x in relations if x["predicate"] == name) for name in names]

    monkeypatch.delattr(novel_predicates, "embed_names")
    names = aggnn.load(stored_run).vocabulary.predicates[1:3]
    before, after = sum_scores(), sum_scores("--predicates", names[0].upper())
    assert after[0] > before[0] and after[1] == pytest.approx(before[1], rel=1e-3)


def test_text_encoder_ranks_a_paraphrase_first():
    try:
        repair, fix, swim = embed_names(("repair", "fix", "swim in"))
    except aggnn.InputError as error:
        pytest.skip(str(error))
    assert repair @ repair == pytest.approx(1) and repair @ fix > repair @ swim + 0.2
