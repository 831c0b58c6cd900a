"""Loads the settings from `configure()`, then `BACKTRAIL_*` variables, then `backtrail.toml`."""

import os
import re
import tomllib
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from backtrail.errors import BacktrailError
from backtrail.folders import default_folders
from backtrail.log import warn_once

FILE_NAME = "backtrail.toml"

Amount = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[int, Meta(gt=0)]


class Section(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """Refuses a misspelt key, because ignoring one under `[privacy]` would leak data."""


class Price(Section, frozen=True):
    """Gives prices in USD for a million tokens. Cache reads and writes cost as much as input unless given."""

    input: Amount
    output: Amount
    cached: Amount | None = None
    cache_write: Amount | None = None
    context_window: Positive | None = None


class Retention(Section, frozen=True):
    vault_hours: Amount | None = None  # unset, both are 48 hours that leave out Saturday and Sunday
    sample_after_hours: Amount | None = None
    sample_rate: Share = 0.1
    keep_first_per_day: Annotated[int, Meta(ge=0)] = 100
    detail_days: Amount = 14
    summary_months: Positive = 13
    audit_years: Positive = 5
    silence_minutes: Amount = 30


class Privacy(Section, frozen=True):
    keys: tuple[str, ...] = ()
    patterns: dict[str, str] = {}  # kind of pseudonym -> regular expression
    allow_keys: tuple[str, ...] = ()
    allow_values: tuple[str, ...] = ()
    previews: bool = True

    def __post_init__(self) -> None:
        for kind, pattern in self.patterns.items():
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(
                    f"the pattern {kind!r} is not a valid regular expression: {error}"
                ) from error


class Alerts(Section, frozen=True):
    webhook: str | None = None
    window_hours: Amount = 24
    forced_share: Share | None = None
    failed_share: Share | None = None
    argument_error_rate: Share | None = None
    cost_p90: Amount | None = None
    steps_p95: Amount | None = None
    spans_lost: Amount | None = None


class Auth(Section, frozen=True):
    """Sign-in through OpenID Connect."""

    issuer: str
    client_id: str
    roles: dict[str, Literal["reader", "auditor", "admin"]] = {}
    groups_claim: str = "groups"
    scopes: tuple[str, ...] = ("email", "profile")

    def __post_init__(self) -> None:
        if not re.match(r"https://|http://(?:localhost|127\.0\.0\.1|\[::1\])(?::\d+)?(?:/|$)", self.issuer):
            raise ValueError("the issuer must be an address that starts with https://")

    def roles_of(self, address: str | None, groups: list[str]) -> list[Literal["reader", "auditor", "admin"]]:
        """Return the roles of a person with this verified address and these groups, the widest first."""
        fitting = {
            role
            for key, role in self.roles.items()
            if (address and fnmatchcase(address, key.lower()) if "@" in key else key in groups)
        }
        return [role for role in ("admin", "reader", "auditor") if role in fitting]


class JudgeSettings(Section, frozen=True):
    """The user's own OpenAI-compatible model. If none is named, no model is ever asked to judge."""

    model: str | None = None
    base_url: str | None = None
    context_tokens: Annotated[int, Meta(ge=2000)] = 100_000  # `explain` reads a longer session in parts
    daily_calls: Annotated[int, Meta(ge=0)] = 1000  # about stored runs, by all processes on one store


class Settings(Section, frozen=True):
    dir: Path
    keys: Path
    project: Path  # the folder of backtrail.toml, else the working folder
    store: str | None = None
    url: str | None = None
    token: str | None = None
    public_url: str | None = None
    version: str | None = None
    env: str | None = None
    disabled: bool = False
    record_tests: bool = False
    worker: Literal["process", "thread"] | None = None
    queue_mb: Positive = 384
    outbox_mb: Positive = 1024
    tools: dict[str, Literal["read", "write", "irreversible"]] = {}
    agents: dict[str, str] = {}
    prices: dict[str, Price] = {}
    retention: Retention = Retention()
    privacy: Privacy = Privacy()
    alerts: Alerts = Alerts()
    judge: JudgeSettings = JudgeSettings()
    checks: tuple[dict[str, Any], ...] = ()  # `evals/stored_checks.py` reads them
    auth: Auth | None = None

    @property
    def has_embedded_store(self) -> bool:
        """Whether the store is an embedded ClickHouse, which only one process can open."""
        return (self.store or "").startswith("chdb://")

    def effect_of(self, tool: str) -> Literal["read", "write", "irreversible"] | None:
        """Return the effect that `[tools]` gives a tool, by its name or the first matching pattern."""
        fitting = (effect for pattern, effect in self.tools.items() if fnmatchcase(tool, pattern))
        return self.tools.get(tool) or next(fitting, None)


_NO_VARIABLE = (
    "project",
    "tools",
    "agents",
    "prices",
    "retention",
    "privacy",
    "alerts",
    "judge",
    "checks",
    "auth",
)
VARIABLES = {
    name: f"BACKTRAIL_{name.upper()}" for name in Settings.__struct_fields__ if name not in _NO_VARIABLE
}
_NEEDED_TO_RECORD = {"dir", "keys", "project", "store", "url", "token", "disabled", "tools", "privacy"}
_SWITCH = {"yes": True, "on": True, "no": False, "off": False}


def load_settings(overrides: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings. Raises `BacktrailError` if any is wrong."""
    return _validate(_merge(overrides or {}, warn=False))


def load_recording_settings(overrides: Mapping[str, Any], *, warn: bool = True) -> tuple[Settings, list[str]]:
    """Return the settings for an agent, and the names of the wrong ones that it can record without.

    Those are left at their defaults. A mistake in any other, or in `overrides`, raises `BacktrailError`.
    """
    merged, ignored = _merge(overrides, warn=warn), []
    required = {name: merged[name] for name in ("dir", "keys", "project")}
    for name in merged.keys() - overrides.keys() - _NEEDED_TO_RECORD:
        try:
            _validate(required | {name: merged[name]})
        except BacktrailError as error:
            from difflib import get_close_matches

            meant = get_close_matches(name, Settings.__struct_fields__, 1, cutoff=0.8)
            if not meant or meant[0] in _NEEDED_TO_RECORD:
                raise
            ignored += meant
            del merged[name]
            if warn:
                warn_once(f"{error} Until then, runs are recorded without `{meant[0]}`.")
    return _validate(merged), ignored


def is_switched_off() -> bool:
    """Return whether the environment disables Backtrail. No file is read, so a decorator may ask."""
    return _SWITCH.get(os.environ.get(VARIABLES["disabled"], "").strip().lower(), False)


def _merge(overrides: Mapping[str, Any], *, warn: bool) -> dict[str, Any]:
    here = Path.cwd()
    file = next((f for folder in (here, *here.parents) if (f := folder / FILE_NAME).is_file()), None)
    project = file.parent if file else here
    variables: dict[str, Any] = {
        name: text for name, variable in VARIABLES.items() if (text := os.environ.get(variable, "").strip())
    }
    for name in variables.keys() & {"disabled", "record_tests"}:
        variables[name] = _SWITCH.get(variables[name].lower(), variables[name])

    merged: dict[str, Any] = {"project": project}
    for layer, base in ((_read(file) if file else {}, project), (variables, here), (overrides, here)):
        for name, value in layer.items():
            if name in ("dir", "keys") and isinstance(value, str | os.PathLike):
                merged[name] = base / Path(value).expanduser()
            elif isinstance(value, dict) and isinstance(merged.get(name), dict):
                merged[name] = merged[name] | value
            elif value is not None:
                merged[name] = value

    # A container with one volume must not lose its keys, so they follow a folder that the user names.
    if isinstance(named := merged.get("dir"), Path):
        return {"keys": named / "keys"} | merged
    return default_folders(warn=warn and not merged.get("disabled")) | merged


def _validate(merged: dict[str, Any]) -> Settings:
    try:
        return msgspec.convert(merged, Settings, strict=False, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        raise BacktrailError(
            f"A setting is wrong: {error}. Correct it in {Path(merged['project'], FILE_NAME)}, in its "
            "BACKTRAIL_ variable or in configure(); docs/settings.md lists them all."
        ) from error


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise BacktrailError(f"Cannot read {file}: {error}. It must be TOML, saved as UTF-8.") from error
