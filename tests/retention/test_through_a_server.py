import pytest

import backtrail
from backtrail.api import retention
from backtrail.api.audit import audit_list, audit_show, audit_verify, open_arguments
from backtrail.api.why import why
from backtrail.errors import Denied
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from tests.agents import serve
from tests.serving import Server

ANNA = "anna@example.com"


def test_each_role_does_its_part_from_another_host(tmp_path):
    with Server(tmp_path / "served") as server:

        def acting_as(role):
            settings = {"url": server.url, "token": server.token(role), "keys": server.folder / "keys"}
            return Workspace(load_settings(settings))

        backtrail.configure(url=server.url, token=server.token("writer"))
        run = serve(mail_to=ANNA)
        assert backtrail.flush(30)
        with acting_as("reader") as reader, acting_as("auditor") as auditor, acting_as("admin") as admin:
            assert [cause.run for asker in (reader, auditor) for cause in why(asker, ANNA)] == [run, run]
            assert retention.pin(reader, run).pinned
            assert open_arguments(auditor, audit_show(auditor)[0])["address"] == ANNA
            revealed, call = audit_list(auditor)
            assert (revealed.user.partition("-")[0], call.outcome) == ("auditor", "ok")
            for refused in (audit_list, retention.prune, lambda asker: retention.forget(asker, ANNA, True)):
                with pytest.raises(Denied):
                    refused(reader)

            head = audit_verify(auditor).head
            assert retention.forget(admin, ANNA, erase=True, audit=True).runs == [run]
            verdict = audit_verify(auditor, head)
            assert (verdict.ok, verdict.chains) == (True, 2)
