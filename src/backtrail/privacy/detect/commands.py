"""Finds passwords by their place in a command, a statement, a connection string or a password file."""

from backtrail.privacy.detect.match import SECRET, Detector, shape

# Quoted or bare, and neither a variable nor a placeholder nor the next option.
_ARGUMENT = (
    r"""(?:(?P<quote>\\*+["'])|(?!-))(?![$<{%])"""
    r"""(?P<value>(?>(?(quote)[^\n"'\\\x01]|[^\s"'`\\\x01])){3,200}+)"""
)
_OTHER_ARGUMENTS = r"(?:[^\n|;&]|(?<=   )\n){0,300}?"  # a backslash that ends a line has become spaces


def _password(triggers: str, pattern: str) -> Detector:
    return shape(SECRET, triggers, pattern, by_shape=False)


DETECTORS = [
    _password(
        " curl ",
        rf"""curl{_OTHER_ARGUMENTS} (?:-u|--user|--proxy-user)[ =]?(?:\\*+["'])?[^\s:"']{{0,80}}+:"""
        r"""(?![$<{%])(?P<value>[^\s"'`\\\x01]{3,200}+)""",
    ),
    _password(" mysql| mariadb", rf"(?:mysql|mariadb)[a-z-]*+(?= ){_OTHER_ARGUMENTS} -p{_ARGUMENT}"),
    _password(
        " sshpass | docker login | podman login | az login | oc login | mongosh ",
        rf"\w++(?= ){_OTHER_ARGUMENTS}(?<!ssh) -p ?(?!\d{{1,5}}\b){_ARGUMENT}",
    ),
    _password(" redis cli ", rf"redis-cli{_OTHER_ARGUMENTS} -a {_ARGUMENT}"),
    _password(" requirepass | masterauth ", rf"\w++ (?=\S*[\d\"'_-]){_ARGUMENT}"),
    _password(
        " identified by  | identified with ",
        rf"""(?i:identified (?:with \w+ )?by) (?=\\*+["']){_ARGUMENT}""",
    ),
    _password(
        " auth  |basicauth |digestauth ",
        rf"""(?:auth ?= ?|\w+Auth)\((?:[\w.]++|\\*+["'][^"'\n]{{0,80}}+["']), ?(?=\\*+["']){_ARGUMENT}""",
    ),
    _password(  # Terraform
        " variable ",
        r"""variable \\++"\w{0,40}?(?:password|secret|token|api_key)\\++" \{[^{}]{0,300}?"""
        rf"""\bdefault *+= *+(?=\\++"){_ARGUMENT}""",
    ),
    _password(" jdbc oracle ", r"""jdbc:oracle:\w++:\w++/(?P<value>[^\s"\x01]{1,128})@"""),
    shape(  # Go's address of a MySQL database
        SECRET,
        "@tcp |@unix ",
        r"""\w:(?!//)(?P<value>[^\s"\x01]{1,64}?)@(?:tcp|unix)\(""",
        back=70,
        by_shape=False,
    ),
    shape(  # the hash of a password, from which a weak one can be worked out
        SECRET,
        " 0a 00 | 0b 00 | 0y 00 | argon0| apr0 | pbkdf0",
        r"(?<=\$)(?:2[aby]|argon2i?d?|apr1)\$[\w$=,./+]{28,}+|pbkdf2[_:-]sha[\w$:./+=]{30,}+",
    ),
    shape(  # a line of /etc/shadow, found by its dates, since its start looks like any number in JSON
        SECRET, " 00000 0 00000 ", r"(?<=\$)(?P<value>[156y]\$[\w=./]{1,64}+\$[\w$./]{22,}+):\d{5}", back=160
    ),
]
