"""Finds credentials that can be told by their shape, or by their place in a URL."""

import re
from collections.abc import Iterable

from backtrail.privacy.detect.labels import IS_PASSWORD
from backtrail.privacy.detect.match import SECRET, Detector, Match, Pattern, shape, split
from backtrail.privacy.detect.passphrases import is_passphrase, passphrase
from backtrail.privacy.normalized_text import NormalizedText, fold

_PRIVATE_KEY = re.compile(
    r'-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?>[^"-]|-(?!----))*+(?:-----END [A-Z ]{0,40}-----)?'
).match
_LONGEST_KEY = 200  # a longer match is read once, however many prefixes it holds
_BASE64_RUN = 64  # so many letters and digits in a row are encoded data, such as an image
_IS_BASE64 = re.compile(rf"[\w+/-]{{{_BASE64_RUN}}}", re.ASCII).fullmatch
_IS_PROSE_IN_A_QUERY = re.compile(r"(?:\+[A-Za-z]?[a-z]{1,12}){2}\+$").search
_LONG_PARTS = re.compile(r"[A-Za-z0-9]{12,}").findall
_IS_UUID = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}").fullmatch
_QUERY_KEYS = "key|appid|app_id|appkey|app_key|sig|signature|hmac|code|jwt|sas|ak|sk|sid|sessionid|wstoken"
_NOT_A_LOOKUP_KEY = "".join(
    f"(?<!(?i:{word}).{{4}})"
    for word in split(
        "idempotency|cache|partition|sort|primary|foreign|public|publishable|object|s3|row|routing|dedup|"
        "lock|site|websocket"
    )
)
_SPOKEN = Pattern(
    r"""(?:(?P<call>\((?=\\*+["']))|[a-z]{0,3}+(?:(?P<whose> (?:for|of|on)(?: [\w@.-]{1,40}+){1,4}?)?"""
    r"""(?P<verb>(?: is| was| has been| will be)? (?:re)?(?:set|changed|updated) to| (?:will|should) be"""
    r"""|'s| (?:is|was|to|jest|ist|est|es|e)(?: now| still)?| are \S{1,64} (?:and|/))| -)? """
    r"""|[\x80-\xff]{0,3}+ ?(?<=[ \x80-\xff]))"""
    r"""(?:(?:\\++"|['`])(?P<phrase>[^\s"'`\\\x01<${%][^\n"'`\\\x01]{3,64}+)(?=\\++"|['`])"""
    r"""|['`]?(?P<word>[^\s"'`\\\x01\x80-\xff]{3,200})(?<![.,;:)?]))"""
)
_HAS_DIGIT_OR_SIGN = re.compile(r"(?=.{4}).*[\d!#$%*@]").match
_IS_PASSWORD = re.compile(rf"(?!pw[a-ce-z]){IS_PASSWORD}").match
_IS_DIGIT_CODE = re.compile(
    fold("(?i:cv[vc]|otp|(?:pin|verification|one.time|security).code)|PIN|验证码|暗証番号")
).match
_IS_MADE_UP = re.compile(r"(?!\d+-|[(\[<{$%-]|.*[=/(])(?=.*[A-Za-z]{2})(?=.*(?:\d|[!#$%*@].)).{7,}").match
_BEFORE_ITS_NAME = Pattern(
    r"""(?<![^\s"'`])(?P<value>[^\s"'`\\\x01]{4,64}+)\\*+["'`]? (?:is|as) (?:your|my) (?:\w++ ){0,2}?"""
    rf"(?:(?P<password>{IS_PASSWORD})|(?i:(?:verification|security|login|sign.in|one.time) code|otp|pin))\b"
)
_IS_A_CODE = re.compile(r"(?:[A-Z]-)?\d{4,8}").fullmatch
_IS_CODE_OR_PATH = re.compile(r"[(\[]|://|^/").search


def _private_key(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    """Match a PEM key up to its last line, or as far as it goes if it was cut short."""
    found = _PRIVATE_KEY(view.plain, max(at - 5, 0))
    return (Match(*found.span(), SECRET, True),) if found else ()


def _is_random(text: str) -> bool:
    """Tell a token from the next word of a sentence, or from a name in code."""
    tail = text[3:]
    return any(map(str.isdigit, tail)) or not (tail.islower() or tail.isupper()) or len(tail) > 32


def _has_random_part(text: str) -> bool:
    """Tell a generated value from a record number, a file name or words joined by hyphens."""
    return any(
        not part.isdigit() and len(re.findall(r"\d\D|[a-z][A-Z](?![a-z]{2})|\d$", part)) >= 2
        for part in _LONG_PARTS(text)
    )


def _vendor_key(prefixes: str, rest: str) -> Detector:
    """Match one of the prefixes and then `rest`, whatever stands before it.

    Removing a colour code joins a key to the word before it, so no word boundary is required. Many words end
    in "sk", so there a joined key must look random: "task-2026-09-21" is none.
    """
    starts = tuple(split(prefixes))
    lazy = Pattern(f"(?:{'|'.join(map(re.escape, starts))}){rest}")

    def detect(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
        plain = view.plain
        if not plain.startswith(starts, at) or at < view.reached.get(lazy, 0) or _is_inside_base64(plain, at):
            return ()
        if not (found := lazy.regex.match(plain, at)):
            return ()
        key, before = found[0], plain[at - 1 : at]
        view.reached[lazy] = found.end() if len(key) > _LONGEST_KEY else 0
        if before.isascii() and before.isalpha() and key.startswith("sk"):
            is_key = _has_random_part(key) and not (key.islower() and len(key) < 35)
        else:
            is_key = _is_random(key) or (key.startswith("sk") and len(key) > 18)
        return (Match(at, found.end(), SECRET, True),) if is_key else ()

    triggers = {re.sub(r"\d", "0", re.sub(r"[_.-]", " ", prefix.lower())) for prefix in starts}
    return Detector(sorted(triggers), detect)


def spoken_secret(plain: str, at: int, end: int) -> list[Match]:
    """Match a credential after a word for it, with no sign between: "my password is …", `--token …`."""
    found = _SPOKEN.regex.match(plain, end)
    if not found:
        return []
    before, value = plain[max(at - 4, 0) : at], found["phrase"] or found["word"]
    if found["call"]:
        is_secret = before.endswith(("set", "set_", "with"))
    elif before[-1:].isascii() and before[-1:].isalpha() and not plain[at:end].isupper():
        is_secret = False
    elif found["verb"] and not found["whose"] and _HAS_DIGIT_OR_SIGN(value):
        is_secret = True
    elif _IS_PASSWORD(plain, at):
        is_quoted = found["phrase"] and (found["verb"] or plain[at:end].isupper() or is_passphrase(value))
        is_secret = bool(is_quoted or _IS_MADE_UP(value))
    elif _IS_DIGIT_CODE(plain, at):
        is_secret = value.isdigit() and (len(value) > 3 or plain[at] in "cC")
    else:
        is_secret = _has_random_part(value) and not _IS_CODE_OR_PATH(value)
    matches = [Match(*found.span("phrase" if found["phrase"] else "word"), SECRET)] if is_secret else []
    return matches + passphrase(plain, found.start("word")) if found["verb"] and found["word"] else matches


def _named_after_it(view: NormalizedText, at: int, end: int) -> Iterable[Match]:
    """Match a credential before the word for it: "482913 is your code", "use … as your password"."""
    found = _BEFORE_ITS_NAME.regex.search(view.plain, max(at - 80, 0), at + 48)
    is_secret = found and (_IS_MADE_UP(found["value"]) if found["password"] else _IS_A_CODE(found["value"]))
    return (Match(*found.span("value"), SECRET),) if found and is_secret else ()


def _is_inside_base64(plain: str, at: int) -> bool:
    before = plain[max(at - _BASE64_RUN, 0) : at]
    return bool(_IS_BASE64(before)) and not _IS_PROSE_IN_A_QUERY(before) and not before.islower()


DETECTORS = [
    _vendor_key("sk-|sk_|rk_live_|rk_test_", r"[\w-]{8,}+"),
    _vendor_key(
        "ghp_|gho_|ghu_|ghs_|ghr_|github_pat_|glpat-|hf_|npm_|gsk_|csk-|whsec_|pypi-|xai-|pplx-|tvly-|lsv2_|"
        "nvapi-|pcsk_|dop_v1_|shpat_|shpss_|figd_|ntn_|lin_api_|sntrys_|GOCSPX-|hvs.|dckr_pat_|sbp_|"
        "sb_secret_|glsa_|shpca_|shppa_|sq0atp-|sq0csp-|xkeysib-|PMAK-|NRAK-|AGE-SECRET-KEY-",
        r"[\w-]{16,}+",
    ),
    _vendor_key("bt_", r"[0-9a-f]{48}(?:\.[A-Z2-7]++)?"),  # our own tokens
    _vendor_key("xoxa-|xoxb-|xoxc-|xoxd-|xoxe-|xoxo-|xoxp-|xoxr-|xoxs-|xapp-", r"[\w-]{10,}+"),
    _vendor_key("AKIA|ASIA", r"(?=[A-Z0-9]{16}(?![A-Z0-9]))\w{16}"),
    _vendor_key("ATATT3|ATCTT3", r"[\w=-]{40,}+"),
    _vendor_key("dapi", r"[0-9a-f]{32}\b"),
    _vendor_key("r8_", r"[A-Za-z0-9]{37}\b"),
    _vendor_key("AIza", r"[\w-]{30,}+"),
    _vendor_key("ya29.", r"[\w.-]{20,}+"),
    _vendor_key("SG.", r"[\w-]{16,}+\.[\w-]{16,}+"),
    _vendor_key("eyJ", r"[\w-]{6,4000}+(?:\.[\w-]*+){1,3}\.[\w-]*+"),
    shape(SECRET, "bearer ", r"(?i:bearer)[ +]+(?P<value>[\w.~+/-]{6,}+=*)", _is_random, by_shape=False),
    shape(SECRET, "basic ", r"Basic +(?P<value>(?=\w*[a-z]\w?[A-Z0-9])(?>[A-Za-z0-9+/=]{4}){3,}+)(?![\w-])"),
    shape(SECRET, "hooks slack com", r"hooks\.slack\.com/services/(?P<value>[\w/]{16,}+)"),
    shape(SECRET, " api webhooks 0", r"api/webhooks/\d{15,22}/(?P<value>[\w-]{32,}+)"),  # Discord
    shape(SECRET, "00000000 aa", r"\d{8}:AA[\w-]{33}"),  # Telegram
    shape(SECRET, " sig ", r"(?<=[?&])sig=(?P<value>[\w+/=-]{16,}+)"),
    shape(
        SECRET,
        "|".join(f" {key.replace('_', ' ')} " for key in split(_QUERY_KEYS)),
        rf"(?:(?<=[?&;#\"])|(?<=(?i:amz|oss)-)|(?<=(?i:goog)-)|(?<=oauth_))"
        rf"(?i:{_QUERY_KEYS})=(?P<value>[\w+/=.~-]{{11,}}[\w=])",
        lambda value: _has_random_part(value) or bool(_IS_UUID(value)),
        by_shape=False,
    ),
    shape(  # STRIPE_KEY=… among variables, and X-Functions-Key: … among headers
        SECRET,
        " key | pat ",
        rf"(?:(?<=[A-Z]_)(?:KEY|PAT)|(?<=[a-z]-)Key){_NOT_A_LOOKUP_KEY}"
        r"""(?:\\*+["'])? ?[=:] ?(?:\\*+["'])?(?P<value>[\w+/=:.~-]{15,}[\w=])""",
        _has_random_part,
        by_shape=False,
    ),
    shape(
        SECRET,
        " reset password | password reset | magic link ",
        r"(?<=/)\w++[_/-]\w++/(?P<value>[\w.=-]{19,}[\w=])",
        _has_random_part,
        by_shape=False,
    ),
    shape(
        SECRET,
        " login is | credentials are | login  ",
        r"(?i:login|credentials)(?: is| are|:) [\w.@+-]{2,64}+ / (?P<value>[^\s\"'\\\x01]{6,64})(?<![.,;)])",
        lambda value: bool(_IS_MADE_UP(value)),
        by_shape=False,
    ),
    Detector([" is your ", " as your ", " is my ", " as my "], _named_after_it),
    Detector(["     begin "], _private_key),
]
