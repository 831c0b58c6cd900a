import base64
import itertools
import json
import random

import pytest

from tests.privacy.masks import kinds, masked, sealed

# Joined here, so that no scanner of repositories takes them for real ones.
KEYS = [
    "sk-" + "proj-Zq12KeyAbCdEf123456789xyz",
    "sk-" + "ant-api03-h7Tq2LmX9vB4nR8cW1zK",
    "sk-" + "3f9a1c07be52d8461a9c30fe7b2d5e84",
    "sk_" + "live_4eC39HqLyjWDarjtT1zdp7dc",
    "rk_" + "test_51HqLyjWDarjtT1zdp7dc",
    "ghp_" + "16C7e42F292c6912E7710c838347Ae178B4a",
    "github_pat_" + "11ABCDEFG0hIjK2lMn3oPq_4rStU5vWx",
    "glpat-" + "x7Yq2LmX9vB4nR8cW1zK",
    "hf_" + "QwErTyUiOpAsDfGhJkLzXcVbNmQwErTyUi",
    "gsk_" + "7Yq2LmX9vB4nR8cW1zKd5Fh",
    "lsv2_" + "pt_3f9a1c07be52d8461a9c30fe7b2d5e84",
    "xoxb-" + "1234567890-abcdefghij",
    "AKIA" + "IOSFODNN7EXAMPLE",
    "AIza" + "SyA1234567890abcdefghijklmnopqrstuv",
    "ya29." + "a0AfH6SMBx7Yq2LmX9vB4nR8cW1zK",
    "SG." + "x7Yq2LmX9vB4nR8cW1zKd5.Fh3f9a1c07be52d8461a9c30",
    "bt_" + "a1" * 24,
    "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxIn0.abc-def_ghi",
    "12345678" + ":AAx7Yq2LmX9vB4nR8cW1zKd5Fh3f9a1c07b",
]
LABELLED = ["Bearer {}", "password={}", "https://app:{}@db/x", "https://maps.test/geo?q=x&key={}"]
NEIGHBOURS = [
    *("", " ", "\n", "\r\n", "\t", "+", "=", ":", "/", "@", "'", '"', "`", "(", ")", "<", ">", ",", "|", "*"),
    *(
        "%20",
        "%22",
        "&quot;",
        "\u00a0",
        "\u200b",
        "“",
        "—",
        "🔑",
        "我的密钥是",
        "です",
        "키",
        "مفتاح",
        "：",
        "。",
    ),
    *(
        "\x1b[32m",
        "\x1b[0m",
        "\x1b[m",
        "\x1b[01;31m\x1b[K",
        "\x1b[38;5;196m",
        "\x1b[2K\r",
        "\x1b(B",
        "\\033[1m",
    ),
]


def leaks(text, secret):
    """Return whether the middle of the secret survives, in a value or in JSON inside one."""
    stored = [function(value) for function in (masked, sealed) for value in (text, json.dumps([text]))]
    return any(secret[-14:-2] in each for each in stored)


@pytest.mark.parametrize("key", KEYS)
def test_a_vendor_key_is_masked_beside_any_neighbour(key):
    texts = [text for other in NEIGHBOURS for text in (f"use{other}{key} now", f"use {key}{other} now")]
    assert [text for text in texts if leaks(text, key)] == []


@pytest.mark.parametrize("template", LABELLED)
def test_a_labelled_credential_is_masked_beside_any_neighbour(template):
    secret = "h7Tq2LmX9vB4nR8cW1zK"
    labelled = template.format(secret)
    texts = [
        text for other in NEIGHBOURS for text in (f"1 {other}{labelled} now", f"1 {labelled}{other} now")
    ]
    assert [text for text in texts if leaks(text, secret)] == []


def test_a_key_with_a_highlighted_prefix_is_masked_whole():
    assert "Zq12" not in masked("found\x1b[01;31m\x1b[Ksk-" + "\x1b[m\x1b[Kproj-Zq12KeyAbCdEf123456789xyz")


@pytest.mark.parametrize(
    ("name", "value"),
    list(
        itertools.product(
            ["key", "appid", "APPID", "api_key", "apikey", "sig", "signature", "X-Amz-Signature", "code"],
            [
                "b6907d289e10d714a6e88b30761fae22",
                "h7Tq2LmX9vB4nR8cW1zK",
                "0b4c7e1a-52d8-4a61-9c30-fe7b2d5e84aa",
            ],
        )
    ),
)
def test_a_credential_in_a_query_is_masked_and_the_rest_stays(name, value):
    assert (
        kinds(f"https://x.test/a?q=Oslo&{name}={value}&n=2") == f"https://x.test/a?q=Oslo&{name}=<secret>&n=2"
    )


@pytest.mark.parametrize(
    "text",
    [
        "https://x.test/a?key=ZAM-1041&code=SUMMER2026",
        "https://x.test/a?key=reports/2026/quarterly-summary.pdf",
        "task-2026-09-21-nightly, risk-assessment-2026, disk_usage_percent_0",
        "task-3f9a1c07be52d846",
        "Change password: Settings > Security.\nPassword: minimum 12 characters.\nAPI key: Dashboard → Keys",
        "Your password has been reset to the default. The password will be sent by post.",
        'Click the password "reset my account" link. ZAM-1041 is your order. This is your password.',
        "My login is broken / unusable, and my username and password are wrong and expired.",
        {"token": {"token_type": "Bearer", "expires_in": 3600, "scope": "read_orders"}},
        {"credentials": {"region": "us-east-1"}, "secret": {"name": "prod-db", "namespace": "payments"}},
        "EURASIA, hf_hub_download, npm_config_registry_url, msg.content",
    ],
)
def test_look_alikes_stay_readable(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("sentence", "value"),
    [
        *(
            (sentence, "Xk29pqLm88")
            for sentence in (
                "Your password has been reset to {}.",
                "The password was changed to {} today.",
                "Your new password will be {}",
                "Use {} as your temporary password.",
                "my username and password are bob and {}",
                "my login is bob / {}",
            )
        ),
        ('I tried the password "{}" and it fails', "correct horse battery"),
        ("{} is your verification code", "482913"),
        ("G-1 sent: {} is your bank login code.", "482913"),
    ],
)
def test_a_credential_in_a_sentence_is_masked(sentence, value):
    assert kinds(sentence.format(value)) == sentence.format("<secret>")


def test_an_image_that_spells_a_key_by_chance_is_sealed_whole():
    noise = base64.b64encode(random.Random(1).randbytes(3000)).decode()
    image = noise + KEYS[13] + noise
    assert sealed(image) == image


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from 93.184.216.34:443 and http://8.8.4.4/x.", "from <ip>:443 and http://<ip>/x."),
        ("[2a00:1450:4001:81b::200e]:80, 2606:4700::1111", "[<ip>]:80, <ip>"),
        *(
            (same, same)
            for same in (
                "10.0.0.3, 192.168.1.20, 127.0.0.1, 203.0.113.9, ::1, fe80::1, 2001:db8::1",
                "version 120.0.99.12, Chrome/118.0.93.70, see 4.2.1.3, 1.3.6.1.4.1.311, 2026:09:21",
            )
        ),
    ],
)
def test_public_ip_addresses_are_masked(text, expected):
    assert kinds(text) == expected
