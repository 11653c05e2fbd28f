from sinkspec.conformance import samples
from sinkspec.spec import alignment


def test_each_sentence_is_nearest_to_its_paraphrase():
    queries, documents = samples.load_sentences("query"), samples.load_sentences("doc")
    result = alignment.align(
        queries.tokens, documents.tokens, a=queries.weights, b=documents.weights
    )
    assert result.transport_cost.argmin(1).tolist() == list(range(12))
