"""The manual's examples run, and it names everything that a user can type."""

import re
import shlex
from datetime import timedelta

import pytest
import typer

import backtrail
from backtrail import settings
from backtrail.cli.main import app
from backtrail.trace.times import now
from tests.conftest import ROOT

PAGES = {
    page.name: page
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
MANUAL = "\n".join(page.read_text() for page in PAGES.values())


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def examples(language):
    return [
        pytest.param(block, id=f"{page}-{place}")
        for page in PAGES
        for place, block in enumerate(blocks(page, language))
    ]


def commands(group, words=()):
    for name, command in getattr(group, "commands", {}).items():
        yield (*words, name), command
        yield from commands(command, (*words, name))


@pytest.mark.parametrize("source", examples("python"))
def test_python_examples_run(script, source):
    assert "Backtrail:" not in script(source).stderr


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")])
def test_commands_run_in_the_demo(demo, cli, page):
    for line in re.findall(r"^\$ backtrail (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        line = line.replace("start=2026-09-20", f"start={now().date() - timedelta(days=1)}")
        done = cli(*shlex.split(line, comments=True), status=None, parse=False)
        assert done.returncode in (0, 1) and "Traceback" not in done.stderr, f"{line}\n{done.stderr}"


@pytest.mark.parametrize("text", examples("toml"))
def test_settings_examples_load(tmp_path, text):
    (tmp_path / "backtrail.toml").write_text(text)
    assert settings.load_settings().project == tmp_path


def test_every_command_and_option_is_named():
    everything = dict(commands(typer.main.get_command(app)))
    options = {(*words, each.opts[0]) for words, command in everything.items() for each in command.params}
    unnamed = [" ".join(words) for words in everything if " ".join(words) not in MANUAL]
    unnamed += [
        " ".join(words)
        for words in options
        if words[-1].startswith("--") and not re.search(rf"--(no-)?{words[-1][2:]}\b", MANUAL)
    ]
    assert unnamed == []


def test_every_public_name_and_setting_is_named():
    sections = (settings.Settings, settings.Retention, settings.Privacy, settings.Alerts, settings.Price)
    names = [*backtrail.__all__, *settings.VARIABLES.values()]
    names += [field for section in sections for field in section.__struct_fields__]
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def leads_somewhere(path, heading):
        target = PAGES[page].parent / path if path else PAGES[page]
        if not (target.exists() and heading):
            return target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES["README.md"].read_text())) == {
        page.name for page in ROOT.glob("docs/*.md")
    }
