"""Settings: from code, then LLMTRACE_* variables, then llmtrace.toml."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field, structs

from llmtrace._core.chain import Timeouts
from llmtrace._core.policy import PRESETS, Percent, Policy
from llmtrace._core.validation import Name, SettingsError, Switch, checked, checked_table, unknown

DEFAULT_FILE = "llmtrace.toml"
MAX_FILE_BYTES = 1 << 20

Hosts = Annotated[
    tuple[
        Annotated[str, Meta(pattern=r"^([\w.*-]+|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)\Z")], ...
    ],
    Meta(description='a list of hosts with no scheme or port, such as ["api.example", "*.svc"]'),
]
Address = Annotated[
    str,
    Meta(
        pattern=r"^(?i:off|([\w.-]+|\[[0-9a-f:]+\]):([0-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))\Z",
        description='HOST:PORT, such as "127.0.0.1:19464", or "off"',
    ),
]
Header = Annotated[
    str, Meta(pattern=r"^[A-Za-z0-9-]+\Z", description='a header name, such as "x-timeout-ms"')
]
Url = Annotated[
    str, Meta(pattern=r"^https?://\S+\Z", description='a URL, such as "http://prometheus:9090"')
]
Controller = Annotated[
    Literal["adaptive", "rule_of_thumb"], Meta(description='"adaptive" or "rule_of_thumb"')
]
Table = Annotated[dict[str, Any], Meta(description="a table, under its own [heading]")]


class Settings(Struct, frozen=True, kw_only=True):
    policy: Name = "observe"
    rollout: Percent = 100.0
    disabled: Switch = False
    listen: Address = "127.0.0.1:19464"
    status: Switch = False
    include_hosts: Hosts = ()
    exclude_hosts: Hosts = ()
    propagate_to: Hosts = ()
    deadline_header: Header = "x-request-timeout-ms"
    controller: Controller = "adaptive"
    prometheus_url: Url = ""
    timeouts: Timeouts = Timeouts()
    policies: dict[str, Policy] = field(default_factory=lambda: PRESETS)

    @property
    def address(self) -> tuple[str, int] | None:
        host, _, port = self.listen.rpartition(":")
        return (host.strip("[]"), int(port)) if host else None

    def policy_named(self, name: str) -> Policy:
        if name not in self.policies:
            raise unknown("policy", name, self.policies)
        return self.policies[name]

    def has_models_at(self, host: str) -> bool:
        included = not self.include_hosts or listed(host, self.include_hosts)
        return included and not (self.exclude_hosts and listed(host, self.exclude_hosts))


_TIMEOUT_TYPES = {field.name: field.type for field in structs.fields(Timeouts)}
_TABLES = {"timeouts": Table, "policies": Table}
_TYPES = {field.name: field.type for field in structs.fields(Settings)} | _TABLES
_SWITCH_WORDS = {"on": "1", "yes": "1", "off": "0", "no": "0"}

_current: Settings | None = None


def listed(host: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(host, pattern.lower()) for pattern in patterns)


def current() -> Settings:
    return _current or use(load())


def use(settings: Settings) -> Settings:
    global _current
    _current = settings
    return settings


def default_path() -> str | None:
    return os.environ.get("LLMTRACE_CONFIG") or (
        DEFAULT_FILE if os.path.exists(DEFAULT_FILE) else None
    )


def load(path: str | None = None, from_code: Mapping[str, object] | None = None) -> Settings:
    """Read all three sources. An error names the source, the key and the fix."""
    if (from_code or {}).get("disabled", _variable("disabled")):
        # The off switch must work even when the other settings are broken.
        return Settings(disabled=True)
    settings = Settings()
    if path := path or default_path():
        with _blaming(path):
            settings = _changed(settings, _read(path))
    policy_source = path or DEFAULT_FILE
    for key in _TYPES.keys() - _TABLES.keys():
        if (value := _variable(key)) is not None:
            settings = structs.replace(settings, **{key: value})
            policy_source = "LLMTRACE_POLICY" if key == "policy" else policy_source
    if from_code:
        policy_source = "instrument()" if "policy" in from_code else policy_source
        settings = _changed(settings, from_code)
    with _blaming(policy_source):
        settings.policy_named(settings.policy)
    return settings


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except SettingsError as error:
        raise SettingsError(f"{source}: {error}") from None


def _variable(key: str) -> Any:
    name = f"LLMTRACE_{key.upper()}"
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    value: object = text
    if _TYPES[key] is Hosts:
        value = text.replace(",", " ").split()
    elif _TYPES[key] is Switch:
        value = _SWITCH_WORDS.get(text.lower(), text)
    return checked(name, value, _TYPES[key], strict=False)


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise SettingsError("the file is over the limit of 1 MiB")
        return msgspec.toml.decode(text, type=dict[str, Any])
    except OSError as error:
        raise SettingsError(f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError("the file is not UTF-8; save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise SettingsError(
            f'not valid TOML: {error}. Write each line as key = 30 or key = "text"'
        ) from None


def _changed(settings: Settings, table: Mapping[str, object]) -> Settings:
    _refuse_misplaced(table, _TIMEOUT_TYPES, "", "under [timeouts]")
    values = checked_table(table, _TYPES)
    if "timeouts" in values:
        _refuse_misplaced(values["timeouts"], _TYPES, "timeouts.", "above the first [heading]")
        timeouts = checked_table(values["timeouts"], _TIMEOUT_TYPES, "timeouts.")
        values["timeouts"] = structs.replace(settings.timeouts, **timeouts)
    if "policies" in values:
        values["policies"] = _with_policies(settings.policies, values["policies"])
    return structs.replace(settings, **values)


def _refuse_misplaced(
    table: Mapping[str, object], keys: Mapping[str, object], prefix: str, place: str
) -> None:
    for key in table.keys() & keys.keys():
        raise SettingsError(f"{prefix}{key} is in the wrong place; move it {place}")


def _with_policies(known: dict[str, Policy], tables: dict[str, Any]) -> dict[str, Policy]:
    """`known`, plus the policies in `tables`, which may extend each other in any order."""
    policies = dict(known)
    waiting = {name: dict(checked(f"policies.{name}", tables[name], Table)) for name in tables}
    if "observe" in waiting:
        raise SettingsError("policies.observe enforces nothing; give these limits another name")
    bases = {}
    for name, table in waiting.items():
        base = table.pop("extends", name if name in known else "agent")
        bases[name] = checked(f"policies.{name}.extends", base, Name)
        if base == "observe":
            raise SettingsError(
                f'policies.{name}.extends is "observe", which has no limits; extend "agent", '
                "with rollout = 0 to stay in shadow"
            )
        if base not in known and base not in waiting:
            raise unknown(f"policy in policies.{name}.extends:", base, known | waiting)
    while waiting:
        ready = [
            name for name in waiting if bases[name] not in waiting or bases[name] == name in known
        ]
        if not ready:
            raise SettingsError(
                f"policies.{next(iter(waiting))}.extends goes in a circle; end it at a preset"
            )
        for name in ready:
            policies[name] = _extended(policies[bases[name]], name, waiting.pop(name))
    return policies


def _extended(base: Policy, name: str, table: dict[str, Any]) -> Policy:
    prefix = f"policies.{name}."
    model_tables = checked(f"{prefix}models", table.pop("models", {}), Table)
    policy = base.changed(table, prefix)
    # Shortest first, so that a narrow pattern builds on a wide one wherever it is written.
    for model, overrides in sorted(model_tables.items(), key=lambda entry: len(entry[0])):
        where = f'{prefix}models."{model}"'
        overrides = checked(where, overrides, Table)
        for key, value in overrides.items():
            if isinstance(value, dict):
                raise SettingsError(
                    f'{where}.{key} is a table; put the name in quotes: "{model}.{key}"'
                )
        policy.models[model] = policy.rules_for(model).changed(overrides, f"{where}.")
    return structs.replace(policy, name=name)
