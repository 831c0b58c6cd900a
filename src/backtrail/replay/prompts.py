"""Reads the `--prompt` option: `v7`, `classify=v7`, a file, or `classify=FILE`."""

# ruff: noqa: PTH113

from collections.abc import Sequence
from os.path import isfile  # pathlib's raises if the name is too long, as a pasted prompt is
from pathlib import Path

from msgspec import Struct

from backtrail.errors import BacktrailError, NotFound


class PromptChoice(Struct, frozen=True):
    given: str
    names: tuple[str, ...]  # the prompts that it replaces; none for a bare file, which replaces the only one
    version: str
    file: str | None = None

    def text(self, project: Path, name: str) -> str:
        file = Path(self.file or project / "prompts" / name / f"{self.version}.txt")
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise BacktrailError(f"Cannot read the prompt {file}: {error}. Save it as UTF-8.") from error


def read_choices(given: Sequence[str], project: Path) -> list[PromptChoice]:
    """Parse the options. Raises unless every prompt that they name can be read."""
    choices = [_choice(each, project) for each in given]
    for choice in choices:
        for name in choice.names or ("",):
            choice.text(project, name)
    return choices


class Prompts:
    """Replaces the prompts of one replay."""

    def __init__(self, choices: Sequence[PromptChoice], project: Path) -> None:
        self._choices = choices
        self._project = project
        self.replaced: set[tuple[PromptChoice, str]] = set()  # with the name of the prompt

    def choose(self, name: str, version: str) -> tuple[str, str | None]:
        fitting = [each for each in self._choices if name in each.names or not each.names]
        if not fitting:
            return version, None
        choice = min(fitting, key=lambda each: len(each.names) or float("inf"))
        self.replaced.add((choice, name))
        return choice.version, choice.text(self._project, name)

    def ambiguous(self) -> str | None:
        """Return an error if a bare file replaced several prompts."""
        for choice in self._choices:
            names = sorted(name for used, name in self.replaced if used == choice)
            if len(names) > 1 and not choice.names:
                return (
                    f"The agent has several prompts ({', '.join(names)}). "
                    f"Say which one the file replaces: --prompt NAME={choice.given}"
                )
        return None

    def unused(self) -> str | None:
        """Return an error if a `--prompt` replaced nothing, which must not pass for a harmless change."""
        used = {choice for choice, _ in self.replaced}
        for choice in self._choices:
            if choice not in used:
                return (
                    f"--prompt {choice.given} replaced nothing: the agent must get that prompt from "
                    "backtrail.prompt(name, version)."
                )
        return None


def _choice(given: str, project: Path) -> PromptChoice:
    name, _, what = ("", "", given) if isfile(given) else given.rpartition("=")
    if isfile(file := Path(what)):
        return PromptChoice(given, (name,) if name else (), file.stem, str(file.resolve()))
    folders = [project / "prompts" / name] if name else sorted(project.glob("prompts/*"))
    if names := tuple(name or folder.name for folder in folders if isfile(folder / f"{what}.txt")):
        return PromptChoice(given, names, what)
    raise NotFound(
        f"There is no prompt {given!r}. Save it as {project / 'prompts' / (name or 'NAME') / what}.txt, "
        "or give the path of a file."
    )
