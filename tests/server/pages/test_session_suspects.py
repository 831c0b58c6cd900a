"""A suspect in an earlier run of the session, wherever it is shown."""

from backtrail.api.runs import show
from backtrail.api.triage import triage
from backtrail.trace.records import Rejection
from tests.diagnosis.made import later, model, report, run, stored, tool

REFUSED = {"status": "rejected", "rejection": Rejection("closed", "the order is closed")}


def test_a_refused_call_points_at_the_write_of_an_earlier_run(server, workspace, cli):
    # The two runs have the same span ids, so a span that is looked up in the wrong run would be found.
    first = run(tool("close_order", order_id="ZAM-1001"), model(), session="chat")
    refused = tool("update_order", fields=REFUSED, order_id="ZAM-1001")
    second = run(tool("get_time"), refused, model("Sorry, it is closed."), at=later(hours=1), session="chat")
    earlier, reported = stored(workspace.store, first, second)
    assert show(workspace, reported).suspects == []

    report(workspace.store, reported)
    view, write = show(workspace, reported), first[1].id
    assert (view.suspects[0].run, view.suspects[0].span, view.suspects[0].rule) == (
        earlier,
        write,
        "earlier_write",
    )

    printed = cli("show", reported, parse=False).stdout
    assert f"backtrail show {earlier[:12]} {write}" in printed
    assert "◀ suspect 1" not in printed
    assert "at another run of its session" in cli("feedback", "open", reported, parse=False).stdout

    with server.client("reader") as client:
        for page in (f"/runs/{reported}", f"/problems/{view.run.problems[0]}"):
            assert f'href="/runs/{earlier}?span={write}#s-{write}"' in client.get(page).text

    (saved,) = triage(workspace, reported)
    assert (saved.cause, saved.span) == ("model", None)
