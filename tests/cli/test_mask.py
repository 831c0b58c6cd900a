import gzip
import json

import pytest

from tests.privacy.masks import outline

LINES = '{"surname": "Qzxv", "t": "qzxv"}\r\n\r\n"qzxv a@b.pl"\r\nbroken a@b.pl\r\n'
MASKED = [{"surname": "<name>", "t": "<name>"}, "qzxv <email>", "broken <email>"]


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.jsonl", LINES.encode("utf-8-sig")), ("a.jsonl.gz", gzip.compress(LINES.encode("utf-16"), mtime=0))],
)
def test_each_record_is_masked_on_its_own(cli, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert outline(cli("mask", name, "--json")) == MASKED


def test_text_keeps_its_lines_and_cannot_steer_the_terminal(cli):
    printed = cli("mask", input="id,surname\n1,Qzx\n\x1b[2J\n").stdout
    assert outline(printed) == "id,surname\n1,<name>\n\\x1b[2J\n"


def test_a_json_document_is_one_record(cli):
    assert outline(cli("mask", "--json", input=json.dumps({"tel": 55501}, indent=2))) == [{"tel": "<phone>"}]


def test_the_project_s_settings_apply(cli, tmp_path):
    (tmp_path / "backtrail.toml").write_text("[privacy.patterns]\npolicy = 'POL-\\d+'")
    assert outline(cli("mask", "--text", "see POL-12").stdout) == "see <policy>\n"


def test_a_text_given_as_a_file_is_refused_with_the_cure(cli):
    assert "--text" in cli("mask", "Anna Nowak", status=2).stderr
