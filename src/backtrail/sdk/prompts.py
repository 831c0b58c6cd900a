"""Prompts, kept as files and recorded by name and version."""

from backtrail.errors import NotFound
from backtrail.sdk import seam, writer
from backtrail.sdk.frame import parent_frame


def prompt(name: str, version: str, *, text: str | None = None) -> str:
    """The text of `prompts/NAME/VERSION.txt`, or `text`. Later model calls of this step record it."""
    name, version = str(name), str(version)
    if seam.active:
        chosen, chosen_text = seam.active.prompt(name, version)
        if chosen != version or chosen_text is not None:
            version, text = chosen, chosen_text
    if frame := parent_frame():
        frame.prompt = frame.span.prompt, frame.span.prompt_version = name, version
    if text is not None:
        return text
    file = writer.get().settings.project / "prompts" / name / f"{version}.txt"
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise NotFound(
            f"Cannot read the prompt {file}: {error}. Save it there as UTF-8, or pass text=."
        ) from error
