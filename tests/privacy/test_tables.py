import csv
import io
import json
import re
import textwrap

import pandas
import pytest

from tests.privacy.masks import masked

HEADER = ["order", "surname", "password", "amount"]
ROWS = [["ZAM-1", "Qzxvath", "sunshine", "12"], ["ZAM-2", "Wvurtle", "moonbeam", "34"]]
LAYOUTS = {
    "clean": [HEADER, *ROWS],
    "title": [["Customer export"], HEADER, *ROWS],
    "padded title": [["Customer export", "", "", ""], HEADER, *ROWS],
    "title with commas": [["Exported on 2 May", " 2026", " EU", " all", " final"], HEADER, *ROWS],
    "title and blank line": [["Customer export", "", "", ""], [], HEADER, *ROWS],
    "title and empty cells": [["Customer export", "", "", ""], ["", "", "", ""], HEADER, *ROWS],
    "merged group header": [["Sale", "Account", "", "Sale total"], HEADER, *ROWS],
    "repeated group header": [["Sale", "Account", "Account", "Sale"], HEADER, *ROWS],
    "full group header": [["Sale", "Who", "Login", "Total"], HEADER, *ROWS],
    "units below": [HEADER, ["", "", "", "EUR"], *ROWS],
    "split header": [["Order", "Last", "Login", "Amount"], ["Id", "Name", "Password", "EUR"], *ROWS],
    "blank below the header": [HEADER, [], *ROWS],
    "blank between rows": [HEADER, ROWS[0], [], ROWS[1]],
    "section title between rows": [HEADER, ROWS[0], ["Returns"], ROWS[1]],
    "second table": [["sku", "colour", "size", "stock"], *[["A1", "red", "M", "3"]] * 9, [], HEADER, *ROWS],
}


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def padded(rows, width, rule=""):
    lines = (f"| {' | '.join(cell.ljust(width) for cell in row)} |\n" if row else "\n" for row in rows)
    return rule + rule.join(lines) + rule


FORMATS = {
    "padded markdown": lambda rows: padded(rows, 20),
    "wide markdown": lambda rows: padded(rows, 70),
    "csv": lambda rows: as_csv(rows, lineterminator="\n"),
    "excel": lambda rows: "\ufeff" + as_csv(rows, delimiter=";"),
    "quoted": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "tabs": lambda rows: as_csv(rows, delimiter="\t"),
    "markdown": lambda rows: "\n".join(f"| {' | '.join(row)} |" if row else "" for row in rows) + "\n",
    "csv in json": lambda rows: json.dumps({"file": as_csv(rows)}),
    "lists": lambda rows: {"values": rows},
}


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_columns_are_masked_in_any_layout(layout, form):
    stored = json.dumps(masked(FORMATS[form](LAYOUTS[layout])))
    assert [cell for row in ROWS for cell in row if cell in stored] == ["ZAM-1", "12", "ZAM-2", "34"]


@pytest.mark.parametrize(
    "text",
    [
        "channel,note\nemail,hello\nchat,bye\nphone,later\nchat,again\n",
        "sku,password\n\nThanks for waiting, that is all I could find.\n",
    ],
)
def test_data_and_prose_are_not_taken_for_a_column(text):
    assert masked(text) == text


FRAME = pandas.DataFrame(ROWS, columns=HEADER)
PAIRS = [pair for row in ROWS for pair in zip(HEADER, row, strict=True)]


@pytest.mark.parametrize(
    "value",
    [
        padded([HEADER, *ROWS], 900),
        padded([HEADER, *ROWS], 20, "+" + ("-" * 22 + "+") * 4 + "\n"),
        padded([("Field", "Value"), ("---", "---"), *PAIRS], 30),
        "".join(f"{key:20}: {cell}\n" for key, cell in PAIRS),
        FRAME.to_json(orient="split"),
        [FRAME.iloc[0], FRAME.iloc[1]],
        str(FRAME),
        FRAME.to_string(index=False),
        str(FRAME.set_index("order")),
        FRAME.set_index(["order", "surname"]),
        FRAME.set_index("order").T,
        [FRAME[name] for name in HEADER],
        "Found 2 rows: " + FRAME.to_csv(index=False),
        padded([[f"`{name}`" for name in HEADER], ["---"] * 4, *ROWS], 0),
        textwrap.indent(padded([HEADER, ["---"] * 4, *ROWS], 0), "> "),
        padded([["note", *HEADER], ["---"] * 5, *([r"a \| b", *row] for row in ROWS)], 0),
        padded([("Field", "Value"), ("---", "---"), *((f"**{key}:**", cell) for key, cell in PAIRS)], 0),
    ],
    ids=[
        *("very wide", "grid", "keys down the side", "aligned keys", "split", "series", "printed"),
        *("without index", "named index", "keys in the index", "transposed", "columns", "lead-in"),
        *("backticks", "quoted", "escaped bar", "bold keys"),
    ],
)
def test_keys_count_however_a_table_is_padded_or_exported(value):
    stored = json.dumps(masked(value))
    assert [cell for row in ROWS for cell in row if cell in stored] == ["ZAM-1", "12", "ZAM-2", "34"]


@pytest.mark.parametrize("form", [lambda row: pandas.Series(row).to_string(), lambda row: list(row.items())])
def test_the_labels_of_one_row_count_as_keys(form):
    row = {"ward": "east wing", "password": "mango7Tundra", "salary": 98431}
    stored = json.dumps(masked(form(row), keys=("salary",)))
    assert [cell for cell in row.values() if str(cell) in stored] == ["east wing"]


@pytest.mark.parametrize("form", ["csv", "excel", "padded markdown"])
@pytest.mark.parametrize(
    ("header", "password"), [(["Key", "Value"], "tulip horse"), (["host", "db"], "mango7Tundra")]
)
def test_a_row_of_two_cells_is_a_key_and_its_value(header, password, form):
    text = FORMATS[form]([header, ["password", password], ["port", "5432"]])
    assert re.sub("<secret:.*?>", "<secret>", masked(text)) == text.replace(password, "<secret>")


def test_a_column_ends_with_its_table():
    goods = padded([["item", "qty"], ["---", "---"], ["Blue widget", "2"]], 0)
    assert masked(
        padded([["email", "plan"], ["---", "---"], ["a@example.com", "Pro"], []], 0) + goods
    ).endswith(goods)


def test_counts_by_channel_are_not_contact_details():
    counts = "month,email,phone,chat\n2026-01,1204,3821,977\n"
    assert masked(counts) == counts


def test_the_empty_cells_of_a_data_frame_are_not_values():
    printed = "  surname  dob\n0     NaN  NaT"
    assert masked(printed) == printed
