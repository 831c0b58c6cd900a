"""Tells source code that works out a credential from a credential that is written down."""

import re

from backtrail.privacy.detect.match import Pattern

_IS_REFERENCE = re.compile(
    r"[A-Za-z_.]+[(\[]|(?:os|self|args|config|settings)\.|/\w+/"
    r"|\$(?:[{(]|[A-Z_](?:[A-Z\d_]*+|[A-Za-z_]++)(?![\w!#%*]))"
).match
_IS_EXPRESSION = re.compile(
    r"(?:await|yield|not|typeof|async|function|lambda)(?::| [\w(])|new [\w.]++[(<\[;]"
    r"|(?:this|cls|req|request|res|resp|response|data|body|form|payload|params|opts|options|process|ctx|creds|"
    r"""credentials)(?>\??\.[A-Za-z_]++)++(?=[\s,;)}"\\]|$)"""
).match
# As an argument or to an attribute. Alone on its line, `password=password` is a weak password.
_PASSED_ON = re.compile(
    r"""\b([a-z][A-Za-z_]++) ?= ?\1(?=\s*[,)]| (?:or|if) )|\.([a-z_][A-Za-z_]++) = \2(?=[\s;"\\]|$)"""
).finditer
_OPENS_A_BLOCK = Pattern(r'[\n"] *+(?:if|elif|while|for|with|def|class|except|case) [^\n]*+$')


def is_code(plain: str, at: int, *, assigned: bool) -> bool:
    """Return whether a value is `load()` or `$NAME`, or after `=` also `await x` or its own key."""
    if _IS_REFERENCE(plain, at):
        return True
    if not assigned:
        return False
    passed_on = _PASSED_ON(plain, max(at - 48, 0), at + 80)
    return bool(_IS_EXPRESSION(plain, at)) or any(
        each.end() - len(each[1] or each[2]) == at for each in passed_on
    )


def opens_a_block(plain: str, at: int) -> bool:
    """Return whether the colon before `at` ends a line such as `if token:`."""
    return bool(_OPENS_A_BLOCK.regex.search(plain, max(at - 120, 0), at))
