"""Finds paths and hosts in error messages, and private parts of an error wherever it is quoted."""

from collections.abc import Iterator

from backtrail.privacy.detect.match import Match, Pattern, shape
from backtrail.privacy.normalized_text import NormalizedText

_NAME = r"""[^\s"'\\/:;,<>()\[\]{}|\x01]{1,255}"""
# A folder's name may hold spaces. The view turned the \t, \n and \r of Windows paths into blanks.
_FOLDER = rf"{_NAME}+(?: (?=[A-Z]){_NAME}+){{0,2}}"
_STEP = r"(?:/|\\++(?!\")| {2,8}[\t\n]?)"
_PATH = (
    rf"(?:(?<![\w./:<\x01-])(?:~|\.\.?|file://)?/|(?<=[^/]:)/(?!/)|(?<=:///)(?<!file:///)/?)"
    rf"(?:(?>{_FOLDER}/)++(?:{_NAME})?|[\w-]{{1,99}}\.\w+)(?<!\.)"
    rf"|(?:\b[A-Za-z]:(?=\\|/[^/]|  )|(?<!\\)\\\\(?=\\)){_STEP}(?>{_FOLDER}{_STEP}(?=\S))*+{_NAME}(?<!\.)"
)
_DOMAINS = (
    "internal|local|localdomain|lan|corp|intranet|intra|svc|consul|home|private|prod|example|test|invalid|"
    "com|net|org|io|ai|dev|cloud|app|co|biz|info|edu|gov|eu|pl|tr|de|uk|fr|es|it|nl|us|ch|at|cz|se|ca|au|in"
)
_HOST = (
    r"(?<=://)(?:[\w.-]{1,64}(?::\x01*)?@)?(?:[\w.-]++|\[[0-9a-fA-F:]++\])"
    r"|(?<![\w.-])(?:"
    rf"(?:[A-Za-z0-9_-]{{1,63}}+\.){{1,10}}(?i:{_DOMAINS})(?![\w(-]|\.\w)"
    r"|\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
    r"|(?:[0-9a-fA-F]{1,4}:){7}[0-9a-fA-F]{1,4}|(?:[0-9a-fA-F]{1,4}:){1,6}(?::[0-9a-fA-F]{1,4}){1,6}\b"
    r"|[a-z][\w.-]{1,200}+(?<!\.py)(?<!\.js)(?<!\.ts)(?<!\.go)(?=:\d{3,5}\b)(?<!status)(?<!code)(?<!line))"
    r"""|\b(?i:host(?:name| name)?|server(?: at)?)(?:=\\*["']?|:? \\*["']|: )(?P<value>[A-Za-z][\w.-]*+)"""
)
_IN_ERRORS = {"path": Pattern(_PATH), "host": Pattern(_HOST)}

DETECTORS = [
    shape("path", " file ", r'File \\+"(?P<value>[^"<\x01]{1,500}?)\\+", line \d'),
    shape(  # pydantic leaves out the middle of a long input, and may cut a value and its key in two
        "private",
        " input value ",
        r"""input_value=(?=.{20,60}\.\.\..{20,60}, input_type=).{0,60}?"""
        r"""(?P<value>[^'"\\\x01]{0,26}\.\.\.[^'"\\\x01]{0,24})(?=['"\\\x01]|, input_type=)""",
    ),
    shape(  # and so does SQLAlchemy with a long parameter
        "private",
        " characters truncated ",
        r"""(?<=['"])[^'"\x01]{0,160}? \.\.\. \(\d+ characters truncated\) \.\.\. [^'"\x01]{0,160}(?<!\\)""",
        back=180,
    ),
]


def paths_and_hosts(view: NormalizedText) -> Iterator[Match]:
    for kind, pattern in _IN_ERRORS.items():
        for found in pattern.regex.finditer(view.plain):
            yield Match(*found.span(found.lastgroup or 0), kind)
