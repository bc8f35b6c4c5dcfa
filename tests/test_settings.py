"""llmtrace.toml, the variables, and `llmtrace check`."""

import re

import pytest
from typer.testing import CliRunner

import llmtrace
from llmtrace._cli import app
from llmtrace._settings import load

SOUND = "[timeouts]\nclient = 120\ngateway = 90\nrequest = 75\nmodel = 45\ntool = 20\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *arguments):
        if text is not None:
            (tmp_path / "llmtrace.toml").write_bytes(
                text.encode() if isinstance(text, str) else text
            )
        result = CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)
        return result.exit_code, result.output

    return run


@pytest.mark.parametrize("policy", ["observe", "agent", "interactive"])
def test_a_sound_chain_is_accepted(policy, check):
    status, output = check(f'policy = "{policy}"\n{SOUND}')
    assert status == 0
    assert "The chain is sound." in output


@pytest.mark.parametrize(
    ("text", "explanation"),
    [
        (
            "[timeouts]\ngateway = 30\nrequest = 60\nmodel = 45\ntool = 30",
            "inverted: gateway gives up at 30 s, but request works on until 60 s",
        ),
        ("[timeouts]\nclient = 30\nmodel = 45", "inverted: client"),
        ("[timeouts]\ngateway = 60\nrequest = 60", "flat: request .* Lower request to 57 s"),
        ("[timeouts]\nrequest = 60\nmodel = 45\ntool = 30", "overbooked"),
        (
            'policy = "agent"\n[timeouts]\nmodel = 20',
            "retries cannot fit: policy agent needs 30.5 s",
        ),
        ("[timeouts]\ntool = 10", "retries cannot fit: a query tool needs 16.5 s"),
    ],
)
def test_a_bad_chain_is_explained(text, explanation, check):
    status, output = check(text)
    assert status == 1
    assert re.search(explanation, output)


def test_the_chain_can_be_given_as_options(check):
    assert check(None)[0] == 2
    assert check(None, "--gateway", "30", "--request", "60")[0] == 1
    assert check(SOUND, "--gateway", "100")[0] == 0
    assert check(None, "missing.toml") == (
        2,
        "error: missing.toml: cannot read the file: No such file or directory\n",
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[timeouts]\ngatway = 30", "unknown key 'timeouts.gatway'; did you mean gateway?"),
        ("[Timeouts]\ngateway = 30", "did you mean timeouts?"),
        ('[timeouts]\ngateway = "30s"', "timeouts.gateway is '30s'; make it a number of seconds"),
        ("[timeouts]\ngateway = -1", "timeouts.gateway is -1"),
        ("[timeouts]\ngateway = nan", "timeouts.gateway is nan"),
        ("[timeouts]\ngateway = true", "timeouts.gateway is True"),
        ("[timeouts]\ngateway = 30s", "line 2"),
        ("gateway = 30", "move it under [timeouts]"),
        ('[timeouts]\npolicy = "agent"', "move it above the first [heading]"),
        ('policy = "agnet"', "unknown policy 'agnet'; did you mean agent?"),
        ('listen = "9000"', "HOST:PORT"),
        ('listen = "0.0.0.0:70000"', "HOST:PORT"),
        ('propagate_to = "a.example"', "a list of hosts"),
        ('propagate_to = ["https://a.example"]', "no scheme or port"),
        ('exclude_hosts = ["localhost:80"]', "no scheme or port"),
        ("[policies.a]\nidel = 3", "'policies.a.idel'; did you mean idle?"),
        ("[policies.a]\nmax_attempts = 0", "policies.a.max_attempts is 0"),
        ("[policies.a]\nidle_floor = 9\nidle_ceiling = 3", "idle_floor is above idle_ceiling"),
        ('[policies.a]\nextends = "b"\n[policies.b]\nextends = "a"', "goes in a circle"),
        ('[policies.a]\nextends = "bacth"', "did you mean batch?"),
        ("[policies.observe]\nidle = 3", "enforces nothing"),
        ("[policies.a.models.gpt-4.1]\nidle = 3", 'put the name in quotes: "gpt-4.1"'),
        (SOUND.encode("utf-16"), "save it as UTF-8"),
        ("a = " + "[" * 9999, "not valid TOML"),
        ("#" * (2 << 20), "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_reported_with_the_file_the_key_and_the_fix(text, complaint, check):
    status, output = check(text)
    assert status == 2
    assert output.startswith("error: llmtrace.toml: ")
    assert complaint in output


def test_a_file_saved_on_windows_reads_the_same(check):
    assert check(SOUND.replace("\n", "\r\n").encode("utf-8-sig")) == check(SOUND)


def test_code_wins_over_variables_and_they_over_the_file(check, monkeypatch):
    check('policy = "batch"\nlisten = "[::1]:9"\nrollout = 5')
    for name, value in {
        "POLICY": "agent",
        "ROLLOUT": "7",
        "STATUS": "on",
        "PROPAGATE_TO": "a, *.b",
    }.items():
        monkeypatch.setenv(f"LLMTRACE_{name}", value)
    settings = load(from_code={"rollout": 9})
    assert (settings.address, settings.policy, settings.rollout) == (("::1", 9), "agent", 9)
    assert (settings.status, settings.propagate_to) == (True, ("a", "*.b"))


@pytest.mark.parametrize(
    ("name", "value"), [("POLICY", "agnet"), ("DISABLED", "maybe"), ("ROLLOUT", "150")]
)
def test_a_bad_variable_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"LLMTRACE_{name}", value)
    with pytest.raises(llmtrace.SettingsError, match=f"LLMTRACE_{name}.*{value}"):
        load()


def test_policies_extend_each_other_in_any_order(check):
    check(
        '[policies.c]\nextends = "b"\nidle = 1\n[policies.b]\nextends = "batch"\n'
        '[policies.b.models."o*"]\nconnect = 2\n[policies.b.models."o3*"]\ntotal = 3\n'
        "[policies.batch]\nmax_attempts = 7"
    )
    rules = load().policies["c"].rules_for("o3-mini")
    assert (rules.idle, rules.connect, rules.total, rules.max_attempts) == (1, 2, 3, 7)
    assert load().policies["c"].rules_for("gpt").connect == 10


@pytest.mark.parametrize(
    ("name", "overrides", "complaint"),
    [
        ("fast", {}, "use one of: observe"),
        ("agent", {"idel": 1}, "did you mean idle"),
        ("observe", {"idle": 1}, "enforces nothing"),
    ],
)
def test_a_bad_policy_in_code_is_named(name, overrides, complaint):
    with pytest.raises(llmtrace.SettingsError, match=complaint):
        llmtrace.policy(name, **overrides)
