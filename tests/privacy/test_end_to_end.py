import gzip
import json
import logging
import re
from collections import namedtuple
from datetime import UTC
from functools import wraps
from typing import Annotated, Any

import fastapi
import msgspec
import numpy
import pandas
import pydantic
import pytest
import sqlalchemy
from fastapi.testclient import TestClient
from sqlalchemy import orm

import backtrail
from backtrail.api.audit import audit_list
from backtrail.api.runs import runs
from backtrail.trace.values import MAX_BYTES
from tests.privacy.masks import kinds, outline
from tests.privacy.test_shapes import CREDENTIALS

EMAIL = "kontakt@firma.pl"
IBAN = "PL61 1090 1014 0000 0712 1981 2874"


@backtrail.tool(effect="write")
def echo(value):
    return value


@backtrail.model
def ask(messages):
    return "Noted."


@pytest.fixture
def revealed(cli):
    """All that the vault and the audit log give up to someone with every key."""

    def read(run):
        assert backtrail.flush(30)
        entries = cli("audit", "list", "--json")
        shown = [cli("audit", "show", entry["key"], "--json") for entry in entries]
        return json.dumps([cli("reveal", run.id, "--json"), shown], ensure_ascii=False)

    return read


def test_an_email_address_lands_nowhere(recorded, stored_bytes, workspace, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ValueError), backtrail.run("support", tags={"who": EMAIL}, user=EMAIL) as run:
        echo({"deep": [{"to": EMAIL}], EMAIL: 1})
        echo('{"to": "kontakt\\u0040firma.pl"}')
        with backtrail.step(f"write to {EMAIL}"):
            echo("https://crm.example/find?q=kontakt%40firma.pl")
            backtrail.note(who=EMAIL)
        raise ValueError(f"no mailbox {EMAIL}")
    backtrail.feedback(run.id, "wrong", f"It wrote to {EMAIL}")
    assert recorded().run.tool_calls == 3
    assert b"firma.pl" not in stored_bytes() and "firma.pl" not in caplog.text
    assert [found.summary.id for found in runs(workspace, search=EMAIL.upper())] == [run.id]


def test_an_iban_across_the_cut_leaves_no_part(recorded, stored_bytes):
    with backtrail.run("pay"):
        for padding in (470, 485, 495):
            echo(f"{'.' * padding} {IBAN} {'.' * 100}")
        echo(IBAN.lower())
        echo(IBAN.replace(" ", ""))
    previews = [span.output.preview for span in recorded().spans if span.kind == "tool"]
    assert previews[3] == previews[4] and previews[3].strip('"') in previews[0]
    assert not re.search(rb"(?i)PL61 ?1090|1090 1014|1981 ?2874", stored_bytes())


def test_what_debugging_needs_stays_readable(recorded):
    value = {"max_tokens": 5, "name": "get_weather", "order": "ZAM-9999", "n": "12345678901", "s": 1790000000}
    with backtrail.run("orders"):
        echo(value)
    assert json.loads(recorded().spans[-1].output.preview) == value


def test_credentials_are_in_no_store(revealed, stored_bytes):
    secrets = [*CREDENTIALS, "abcdef123456", "hunter2hunter2"]
    with backtrail.run("deploy") as run:
        echo([*CREDENTIALS, {"Authorization": "Bearer abcdef123456"}, "mysql://app:hunter2hunter2@db", EMAIL])
    opened = revealed(run)
    assert EMAIL in opened
    everything = opened + stored_bytes().decode("latin-1")
    assert not [secret for secret in [*secrets, "MIIEow"] if secret in everything]


def test_a_traceback_keeps_module_function_and_line(recorded, stored_bytes):
    source = "def connect():\n    raise OSError('db-prod-3.internal refused, see /home/anna/app/db.log')"
    module = {"__name__": "agent"}
    exec(compile(source, "/home/anna/app/agent.py", "exec"), module)
    with backtrail.run("nightly"):
        try:
            backtrail.tool(module["connect"])()
        except OSError as error:
            ask([{"role": "user", "content": f"It failed: {error}"}])
    error = next(span.error for span in recorded().spans if span.error)
    assert error.frames[-1] == "agent:connect:2"
    assert outline(error.message) == "<host> refused, see <path>"
    assert not re.search(rb"/home/anna|db-prod-3", stored_bytes())


def test_a_confidential_tool_s_text_is_withheld_where_it_returns(revealed, stored_bytes):
    @backtrail.tool(confidential=True)
    def read_memo():
        return {"text": 'The merger with "Żubr" closes on Friday.\nNobody outside the board may know.'}

    with backtrail.run("board") as run:
        memo = read_memo()
        ask(
            [{"role": "user", "content": "What is new today?"}, {"role": "tool", "content": json.dumps(memo)}]
        )
        echo("He wrote: nobody outside the board")
    everything = revealed(run) + stored_bytes().decode("latin-1")
    assert "What is new today?" in everything
    assert not re.search("merger|Friday|outside the board", everything)


def test_airline_customers_are_not_in_the_store_and_record_numbers_are(shared, cli, stored_bytes):
    file = shared / "chats" / "tau-airline" / "gpt-4o-airline.json.gz"
    assert len(cli("import", file, "--json")["runs"]) == 200
    messages = [message for run in json.loads(gzip.decompress(file.read_bytes())) for message in run["traj"]]
    arguments = [call["function"]["arguments"] for m in messages for call in m.get("tool_calls") or ()]
    calls = " ".join(arguments + [m["content"] for m in messages if m["role"] == "tool"])

    def under(keys, text=calls):
        return set(re.findall(rf'"(?:{keys})": ?"([^"]+)"', text))

    words = set(re.findall(r"[\w.@-]+", stored := stored_bytes().decode("latin-1")))
    names = under("first_name|last_name")
    assert len(names) > 50
    # Sealed bytes are random, so they spell a very short name now and then: ask for a space before it.
    assert not [n for n in names if n in words and re.search(rf"[a-z]{{3}}[,:]? {n}\b|\"{n}\"", stored)]
    assert not [value for value in under("email|dob|address1") if value in stored]
    assert under("reservation_id|user_id", " ".join(arguments)) <= words | set(re.findall(r"\w+", stored))


@pytest.mark.parametrize("session", ["kbrzez.zorvax7", "chat-kbrzez.zorvax7-1"])
def test_a_username_is_masked_wherever_its_run_has_it_and_still_finds_the_run(
    recorded, cli, stored_bytes, session
):
    with backtrail.run("support", user="kbrzez.zorvax7", session=session) as run:
        echo({"login": "kbrzez.zorvax7"})
    shown = recorded()
    assert shown.run.user in shown.run.session and shown.run.user in shown.spans[-1].input.preview
    assert b"zorvax" not in stored_bytes()
    for option, value in (("--session", session), ("--search", "kbrzez.zorvax7")):
        assert [each["id"] for each in cli("runs", option, value, "--json")] == [run.id]
    assert cli("conversation", session, "--json")[0]["run"] == run.id


@pytest.mark.parametrize("user", ["cust-42", "mia_li_3668", "104177", "test_user"])
def test_a_user_that_is_a_record_number_or_a_role_stays_readable_in_arguments(recorded, user):
    with backtrail.run("support", user=user):
        echo(user)
    assert user in recorded().spans[-1].input.preview


def test_a_short_username_is_masked_between_underscores(recorded, cli):
    with backtrail.run("support", user="qzx77", session="chat_qzx77_1") as run:
        pass
    assert outline(recorded().run.session) == "chat_<user>_1"
    assert [each["id"] for each in cli("runs", "--session", "chat_qzx77_1", "--json")] == [run.id]


def test_a_sub_agent_gives_its_run_a_session_and_shares_masking_with_any_further_one(recorded, stored_bytes):
    with backtrail.run("outer"):
        for session in ("first", "second"):
            with backtrail.run("inner", session=session):
                echo("try tulipgarden")
    assert recorded().run.session == "first"
    with backtrail.run("later", session="second"):
        echo({"password": "tulipgarden"})
    assert backtrail.flush(30)
    assert b"tulipgarden" not in stored_bytes()


class Jar(pydantic.BaseModel):
    visit: str
    language: str


def verified(key: Annotated[str, fastapi.Security(fastapi.security.APIKeyHeader(name="x-key"))]):
    return key


def signed_in(given: Annotated[object, fastapi.Depends(fastapi.security.HTTPBearer())]):
    return {"id": "cus_NffrFeUfNV2Hib", "proof": given.credentials}


@pytest.mark.parametrize("is_async", [False, True])
def test_what_fastapi_takes_from_a_security_scheme_or_a_cookie_is_not_kept(recorded, cli, is_async):
    def plain(
        jar: "Annotated[Jar, fastapi.Cookie()]",
        key: Annotated[str, fastapi.Depends(verified)],
        who: Annotated[dict, fastapi.Depends(signed_in)],
    ):
        return echo(key)

    @wraps(plain)
    async def awaited(**arguments):
        return plain(**arguments)

    app = fastapi.FastAPI()
    app.get("/")(backtrail.run(awaited if is_async else plain))
    headers = {"x-key": "tulipgardenwrenquartz", "authorization": "Bearer hazelnutgrovewren"}
    client = TestClient(app, cookies={"visit": "zorvaxquillonsnorvik", "language": "en"})
    assert client.get("/", headers=headers).json() == headers["x-key"]
    assert outline(recorded().spans[0].input.data) == {
        "jar": {"visit": "<secret>", "language": "en"},
        "key": "<secret>",
        "who": {"id": "cus_NffrFeUfNV2Hib", "proof": "<secret>"},
    }
    whole = str(cli("reveal", "last", "--json"))
    assert "'language': 'en'" in whole and not any(word in whole for word in ("quillon", "tulip", "hazelnut"))


def test_a_named_tuples_fields_label_its_values(recorded, revealed, stored_bytes):
    Row = namedtuple("Row", "id password diagnosis")
    chart = backtrail.tool(effect="read", mask=["diagnosis"], name="chart")(
        lambda row: [Row(2, "plum5Meadow", "psoriasis")]
    )
    with backtrail.run("clinic") as run:
        chart(Row(1, "mango7Tundra", "sarcoidosis"))
    call = recorded().spans[-1]
    assert outline(call.input.data) == {"row": [1, "<secret>", "<private>"]}
    assert outline(call.output.data) == [{"id": 2, "password": "<secret>", "diagnosis": "<private>"}]
    assert not re.search("mango7|plum5", revealed(run)) and not re.search(b"sarcoid|psoria", stored_bytes())


class AliasedModel(pydantic.BaseModel):
    password: str = pydantic.Field(serialization_alias="F1")
    diagnosis: str = pydantic.Field(serialization_alias="F2")
    ward: str = pydantic.Field(serialization_alias="F3")


class AliasedStruct(msgspec.Struct, rename={"password": "F1", "diagnosis": "F2", "ward": "F3"}):
    password: str
    diagnosis: str
    ward: str


@pytest.mark.parametrize("kind", [AliasedModel, AliasedStruct])
@pytest.mark.parametrize("wrap", [list, pydantic.RootModel[list[Any]]])
def test_a_field_with_an_alias_is_labelled_by_its_name_too(recorded, revealed, stored_bytes, kind, wrap):
    chart = backtrail.tool(effect="read", mask=["diagnosis"], name="chart")(
        lambda row: wrap([kind(password="plum5Meadow", diagnosis="psoriasis", ward="east")])
    )
    with backtrail.run("clinic") as run:
        chart(kind(password="mango7Tundra", diagnosis="sarcoidosis", ward="east"))
    call, masked = recorded().spans[-1], {"F1": "<secret>", "F2": "<private>", "F3": "east"}
    assert (outline(call.input.data), outline(call.output.data)) == ({"row": masked}, [masked])
    assert not re.search("mango7|plum5", revealed(run)) and not re.search(b"sarcoid|psoria", stored_bytes())


def test_a_validation_error_keeps_no_half_of_a_shortened_value(recorded):
    class Visit(pydantic.BaseModel):
        day: int

    check = backtrail.tool(effect="read", mask=["diagnosis"], name="check")(lambda **fields: Visit(**fields))
    with backtrail.run("clinic"), pytest.raises(pydantic.ValidationError):
        check(ward="east wing, second floor", diagnosis="advanced pulmonary sarcoidosis")
    message = recorded().spans[-1].error.message
    assert "Field required" in message and "sarcoid" not in message


@pytest.mark.parametrize("form", [str, lambda error: error.json(), lambda error: repr(error.errors())])
def test_a_validation_error_labels_each_input_by_its_field(form):
    class Signup(pydantic.BaseModel):
        password: str = pydantic.Field(min_length=20)
        pin: int = pydantic.Field(gt=10**6)
        diagnosis: list[int]
        ward: int
        api_key: str

    with pytest.raises(pydantic.ValidationError) as raised:
        Signup(password="mango7Tundra", pin=482193, diagnosis=["sarcoidosis"], ward="east")
    text = form(raised.value)
    stored = kinds(text[: text.rindex("api_key")], keys=("diagnosis",))  # its error repeats all the keys
    assert "east" in stored and not re.search("mango7|482193|sarcoid", stored)


def test_a_database_error_is_masked_by_the_tools_own_keys(recorded):
    @backtrail.tool(effect="read", mask=["diagnosis"])
    def save():
        with sqlalchemy.create_engine("sqlite://").connect() as database:
            database.exec_driver_sql("INSERT INTO missing (id, diagnosis) VALUES (?, ?)", (7, "sarcoidosis"))

    with backtrail.run("clinic"), pytest.raises(sqlalchemy.exc.OperationalError):
        save()
    assert all("(7, '<private:" in span.error.message for span in recorded().spans if span.error)
    assert recorded().spans[-1].error


MEMO = "The merger with Northwind closes on Friday at forty million dollars."


class Page:
    def __init__(self, text):
        self.text = text


class Hidden(pydantic.BaseModel):
    left_out: str = pydantic.Field("", exclude=True)
    secret: pydantic.SecretStr = pydantic.SecretStr("")


class Base(orm.DeclarativeBase):
    pass


class Deal(Base):
    __tablename__ = "deals"
    text = sqlalchemy.Column(sqlalchemy.String, primary_key=True)


def committed(row):
    with orm.Session(engine := sqlalchemy.create_engine("sqlite://")) as session:
        Base.metadata.create_all(engine)
        session.add(row)
        session.commit()
    return row


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("reply", "is_read"),
    [
        (Page(MEMO), True),
        (MEMO.replace("Northwind", '<a href="/nw">Northwind</a>').replace("forty", "<b>forty</b>"), True),
        (Hidden(left_out=MEMO), True),
        (Hidden(secret=MEMO), True),
        (Deal(text=MEMO), True),
        (pandas.DataFrame({"deal": [MEMO], "count": [1]}).groupby("deal").sum(), True),
        ([MEMO, UTC, range(3), ValueError("late"), pandas.Period("2026-01"), numpy.ones(384)], True),
        (pandas.DataFrame({"note": [MEMO] * 10_001}), False),
        ({"lines": iter([MEMO])}, False),
        (committed(Deal(text=MEMO)), False),
    ],
    ids=[
        *("object", "html", "excluded field", "secret field", "row", "group", "harmless objects"),
        *("large table", "iterator", "expired row"),
    ],
)
def test_a_confidential_reply_of_any_type_is_not_quoted(
    workspace, recorded, revealed, reply, is_read, is_streamed
):
    body = (lambda: (yield reply)) if is_streamed else (lambda: reply)
    memo = backtrail.tool(effect="read", confidential=True, name="memo")(body)
    with backtrail.run("board") as run:
        list(memo()) if is_streamed else memo()
        run.output = echo(f"Dear all: {MEMO}")
    view = recorded()
    stored = repr([view, revealed(run), audit_list(workspace)])
    assert not re.search("Northwind|forty", stored) and ("Dear all" in stored) == is_read
    assert view.spans[0].output.not_kept == (None if is_read else "confidential")


def test_a_database_error_keeps_no_part_of_a_shortened_parameter():
    with sqlalchemy.create_engine("sqlite://").connect() as database, pytest.raises(Exception) as raised:
        database.exec_driver_sql("INSERT INTO missing VALUES (?, ?)", (7, "Has asthma. " * 50))
    assert "[parameters: (7, '<private>')]" in kinds(str(raised.value))


def test_sensitive_takes_secrets_bytes_and_containers(recorded):
    with backtrail.run("a") as run:
        backtrail.sensitive(pydantic.SecretStr("fig9Harbor"), b"plum5Meadow", {"code": ["Kestrel9", True]})
        run.output = "fig9Harbor plum5Meadow Kestrel9 code True"
    assert outline(recorded().spans[0].output.preview) == "<private> <private> <private> code True"


def test_a_password_is_masked_below_a_validators_message_of_several_lines():
    class Form(pydantic.BaseModel):
        password: str

        @pydantic.field_validator("password")
        def refuse(cls, _):
            raise ValueError("too weak:\n- add a digit")

    with pytest.raises(pydantic.ValidationError) as raised:
        Form(password="mangofence")
    assert "add a digit [type=value_error, input_value='<secret>'" in kinds(str(raised.value))


def test_a_confidential_item_that_is_too_large_to_learn_is_not_quoted(recorded):
    @backtrail.tool(effect="read", confidential=True)
    def pages():
        yield "Nothing here. " * (MAX_BYTES // 14) + MEMO

    with backtrail.run("board") as run:
        list(pages())
        run.output = f"Dear all: {MEMO}"
    assert "Northwind" not in repr(recorded())
