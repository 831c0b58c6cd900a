"""Retrieved documents are evidence: in the tree, as sources, in a comparison and in a query."""

import json

import pytest

import backtrail
from backtrail.api.analysis import compare
from backtrail.api.retention import forget
from backtrail.api.runs import runs
from backtrail.api.vault import reveal
from backtrail.api.whole_values import whole_value
from backtrail.llm.documents import read_documents
from backtrail.render.outline import folded
from tests.ingest.reading import TRACE, import_bytes, otlp_span, receive, tree

FEES = {"id": "kb-7", "source": "fees.md", "score": 0.91, "text": "Fees. " * 120 + "A bag costs $45."}
PETS = {"id": "kb-2", "source": "pets.md", "score": 0.4, "text": "A cat flies for $125."}


def flattened(prefix, documents):
    return {
        f"{prefix}.{place}.document.{name}": value
        for place, each in enumerate(documents)
        for name, value in (
            ("id", each["id"]),
            ("score", each["score"]),
            ("content", each["text"]),
            ("metadata", json.dumps({"source": each["source"]})),
        )
    }


def described(span):
    return [(each.id, each.source, each.score, each.cut) for each in span.output.documents]


def test_openinference_retrievers_rerankers_and_guardrails_are_kept(workspace, cli):
    kind, prompt = "openinference.span.kind", f"Context: {FEES['text']} What does a bag cost?"
    summary = receive(
        workspace,
        otlp_span(1, {kind: "CHAIN"}),
        otlp_span(
            2,
            {kind: "RETRIEVER", "input.value": "bag fee", **flattened("retrieval.documents", [PETS, FEES])},
            name="find",
        ),
        otlp_span(
            3,
            {kind: "RERANKER", "reranker.query": "bag fee", **flattened("reranker.output_documents", [FEES])},
            name="rank",
        ),
        otlp_span(
            4, {kind: "CHAIN", "input.value": "plumbing in", "output.value": "plumbing out"}, name="format"
        ),
        otlp_span(5, {kind: "LLM", "input.value": prompt, "output.value": "It costs $45."}, name="llm"),
        otlp_span(
            6, {kind: "GUARDRAIL", "input.value": "It costs $45.", "output.value": "PASS"}, name="check"
        ),
    )
    spans = {span.name: span for span in tree(workspace)}
    assert [line.span.purpose for line in folded(tree(workspace)) if line.span.kind == "other"] == [
        "retriever",
        "reranker",
        "guardrail",
    ]
    assert described(spans["find"]) == [("kb-2", "pets.md", 0.4, False), ("kb-7", "fees.md", 0.91, True)]
    assert [(each.origin, each.call, each.document) for each in spans["llm"].sources] == [
        ("tool", spans["rank"].id, "kb-7")
    ]
    assert whole_value(workspace, TRACE, "find", "document.1").value == FEES["text"]
    assert [(each.input, each.output) for each in reveal(workspace, TRACE, "format")] == [
        ("plumbing in", "plumbing out")
    ]
    assert (summary.tool_calls, summary.documents) == (0, ["fees.md", "kb-2", "kb-7", "pets.md"])
    shown = cli("show", "last").stdout
    assert all(text in shown for text in ("bag fee", "kb-7  fees.md  score 0.91", "guardrail", "PASS"))


@pytest.mark.parametrize(
    ("prompt", "found_by", "document"),
    [
        (f"Context: {FEES['text']} What does a bag cost?", 2, "kb-7"),
        ("What does a bag cost?", 2, "kb-7"),
        ("Does a bag cost $45?", 2, None),
        ("What does a bag cost?", 4, None),
    ],
    ids=["in the prompt", "prompt not recorded", "the user said it", "retrieved afterwards"],
)
@pytest.mark.parametrize("step", [1, -1])
def test_a_figure_has_the_same_source_in_any_order_of_batches(workspace, prompt, found_by, document, step):
    kind = "openinference.span.kind"
    spans = [
        otlp_span(found_by, {kind: "RETRIEVER", **flattened("retrieval.documents", [PETS, FEES])}),
        otlp_span(1, {kind: "AGENT"}),
        otlp_span(3, {kind: "LLM", "input.value": prompt, "output.value": "It costs $45."}),
    ]
    for span in [spans[0], spans[2], spans[1]] if step == 1 else spans[::-1]:
        receive(workspace, span)
    [source] = (source for span in tree(workspace) for source in span.sources or ())
    assert source.document == document and not (document and source.doubt)


def test_a_genai_retrieval_needs_no_text(workspace):
    attributes = {
        "gen_ai.operation.name": "retrieval",
        "gen_ai.retrieval.query.text": "bag fee",
        "gen_ai.retrieval.documents": json.dumps([{"id": "kb-7", "score": 0.9}]),
    }
    receive(workspace, otlp_span(1, {"gen_ai.operation.name": "invoke_agent"}), otlp_span(2, attributes))
    span = tree(workspace)[1]
    assert (span.purpose, span.input.preview, described(span)) == (
        "retriever",
        "bag fee",
        [("kb-7", None, 0.9, False)],
    )


def test_a_real_rag_trace_traces_its_answer_to_a_document(shared, workspace):
    (run,) = import_bytes(workspace, (shared / "spans/agent-prism/rag_earnings_agent.json").read_bytes()).runs
    cited = {source.document for span in tree(workspace, run) for source in span.sources or ()}
    assert "data/meta_q4_2023.txt" in cited


def answered_from(documents):
    with backtrail.run("rag") as run:
        backtrail.tool(lambda query: documents, name="search", effect="read")("bag fee")
        prompt = " ".join(each["text"] for each in documents) + " My budget is $300."
        backtrail.model(lambda prompt: "A bag is $45, within your $300.")(prompt)
    assert backtrail.flush(30)
    return run.id


def test_a_decorated_tools_documents_are_cited_compared_and_found(workspace):
    good, lost = answered_from([FEES, PETS]), answered_from([PETS])
    changed = answered_from([FEES | {"text": FEES["text"].replace("$45", "$60")}, PETS])
    (turn,) = (span for span in tree(workspace, good) if span.kind == "model")
    assert [(source.origin, source.document) for source in turn.sources] == [("tool", "kb-7"), ("user", None)]
    assert compare(workspace, good, lost).first_difference.what == "search: misses kb-7"
    assert compare(workspace, good, changed).first_difference.what == "search: has other text in kb-7"
    for where in ("document:kb-7", "document:fees.md"):
        assert {run.summary.id for run in runs(workspace, where=where)} == {good, changed}


def test_a_declared_retriever_may_return_plain_texts(recorded):
    with backtrail.run("rag"):
        backtrail.tool(lambda: ["One.", "Two."], purpose="retriever")()
    assert [each.text for each in recorded().spans[1].output.documents] == ["One.", "Two."]


def test_a_name_that_is_learnt_late_leaves_the_documents_and_messages(workspace, stored_bytes):
    with backtrail.run("rag"):
        backtrail.tool(lambda: [{"id": "zorblatt", "text": "Ask zorblatt about it."}])()
        backtrail.model(lambda prompt: "word " * 200 + "zorblatt")("word " * 200 + "zorblatt")
        assert backtrail.flush(30) and b"zorblatt" in stored_bytes()
        backtrail.sensitive("zorblatt")
    assert backtrail.flush(30) and b"zorblatt" not in stored_bytes()


def test_forget_takes_a_document_out_of_a_summary_that_outlived_its_detail(workspace, prune):
    run = answered_from([FEES | {"id": "KL-0012"}, PETS])
    prune(days=15)
    forget(workspace, "KL-0012", erase=True)
    assert workspace.store.run(run).summary.documents == ["fees.md", "kb-2", "pets.md"]
    assert runs(workspace, where="document:KL-0012") == []


@pytest.mark.parametrize(
    "output",
    [
        [{"page_content": "Text.", "id": "a", "metadata": {"source": "s", "score": 0.5}}],
        [[{"page_content": "Text.", "id": "a", "metadata": {"source": "s"}}, 0.5]],
        [{"node": {"id_": "a", "text": "Text.", "metadata": {"file_name": "s"}}, "score": 0.5}],
        {"matches": [{"id": "a", "score": 0.5, "metadata": {"text": "Text.", "url": "s"}}]},
    ],
)
def test_the_shapes_of_vector_stores_are_documents(output):
    assert read_documents(output) == [("a", "s", 0.5, "Text.")]


@pytest.mark.parametrize(
    "output", [[{"id": 1, "total": 5}], [{"role": "user", "content": "Hi", "id": "m"}], ["a"], [[]]]
)
def test_other_lists_are_not(output):
    assert read_documents(output) == []
