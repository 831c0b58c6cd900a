"""Loads prompts from files, and records their names and versions."""

from backtrail.errors import NotFound
from backtrail.sdk import interceptor, runtime
from backtrail.sdk.span import parent_span


def prompt(name: str, version: str, *, text: str | None = None) -> str:
    """Return the text of `prompts/NAME/VERSION.txt`, or `text`. Later model calls of this step record it."""
    name, version = str(name), str(version)
    if interceptor.active:
        chosen, chosen_text = interceptor.active.prompt(name, version)
        if chosen != version or chosen_text is not None:
            version, text = chosen, chosen_text
    if active := parent_span():
        active.prompt = active.span.prompt, active.span.prompt_version = name, version
    if text is not None:
        return text
    file = runtime.get().settings.project / "prompts" / name / f"{version}.txt"
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise NotFound(
            f"Cannot read the prompt {file}: {error}. Save it there as UTF-8, or pass text=."
        ) from error
