"""Who may call the server: keys, addresses, names and origins."""

import os
from pathlib import Path

import pytest

from serving import CHAT, Server, user

HELLO = {"messages": [user("Hello!")], "max_tokens": 1}
MODELS = "/v1/models"


def test_a_key_is_needed_for_all_but_health(rorqual):
    with Server(rorqual, env=os.environ | {"RORQUAL_API_KEY": "secret\r"}) as server:
        server.call("/health")
        for headers in [{"Authorization": "bearer secret"}, {"x-api-key": "secret"}]:
            server.call(CHAT, HELLO, headers=headers | {"Host": "any.test"})
        for key in ["", "secre", "secretsecret", "Secret"]:
            error = server.call("/v1/messages", HELLO, 401, headers={"x-api-key": key})
            assert (error["type"], error["error"]["type"]) == ("error", "authentication_error")
        for path in ["/metrics", "/models", "/health/../metrics", "/anthropic/v1/models"]:
            server.call(path, status=401)
    assert not any("Hello" in line or "secret" in line for line in server.log)
    assert sum(f"{CHAT} 200" in line for line in server.log) == 2


def test_every_key_given_is_taken_and_none_is_shown(rorqual, tmp_path):
    file = tmp_path / "our keys.txt"
    file.write_bytes(b"\xef\xbb\xbfkey-c\r\n\r\n# the team\r\n  key-d \r\nkey-e")
    keys = ["--api-key", "key-a", "--api-key=key-b", "--api-key-file", file]
    with Server(rorqual, *keys, env=os.environ | {"RORQUAL_API_KEY": "key-f"}) as server:
        for letter in "abcde":
            server.call(MODELS, headers={"Authorization": f"Bearer key-{letter}"})
        for key in ["", "# the team", "key-", "key-f"]:
            server.call(MODELS, status=401, headers={"x-api-key": key})
        shown = Path(f"/proc/{server.process.pid}/cmdline").read_bytes()
    assert b"--api-key" in shown and b"key-a" not in shown and b"key-b" not in shown


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", "no API key"), (b"\r\n# none\n", "no API key"), (b"good\nse\x01cret\n", "line 2 of")],
)
def test_a_faulty_file_of_keys_never_opens_the_server(rorqual, tmp_path, content, words):
    (tmp_path / "keys").write_bytes(content)
    message = rorqual.refusal("serve", "--api-key-file", tmp_path / "keys", status=2)
    assert words in message and "cret" not in message


def test_a_missing_or_empty_key_never_opens_the_server(rorqual, tmp_path):
    assert "absent" in rorqual.refusal("serve", "--api-key-file", tmp_path / "absent")
    assert "empty" in rorqual.refusal("serve", "--api-key=a", "--api-key= ", status=2)
    assert "empty" in rorqual.refusal("serve", env=os.environ | {"RORQUAL_API_KEY": ""}, status=2)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_an_open_address_needs_a_key(rorqual, host):
    message = rorqual.refusal("serve", "--port=0", "--host", host, status=2)
    assert "--allow-no-key" in message and "listening" not in message


def test_an_open_address_may_be_meant(rorqual):
    with Server(rorqual, "--host=0.0.0.0", "--api-key=a") as server:
        server.call(MODELS, status=401)
    with Server(rorqual, "--host=0.0.0.0", "--allow-no-key") as server:
        server.call(MODELS, headers={"Host": "192.0.2.1:8080"})
        server.call(MODELS, status=403, headers={"Host": "rebound.test"})


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:80", "app.localhost", "127.8.0.1:1", "[::1]:8080", "[::1]"]
)
def test_loopbacks_names_are_answered(server, host):
    server.call(MODELS, headers={"Host": host})


@pytest.mark.parametrize(
    "host",
    [
        *("rebound.test", "localhost.rebound.test", "127.0.0.1.rebound.test", "notlocalhost"),
        *("localhost:80@rebound.test", "[::1].rebound.test", "192.0.2.1", "[::]", "", "a" * 2000),
    ],
    ids=lambda host: host[:30],
)
def test_other_names_are_refused_without_a_key(server, host):
    assert (
        "--allow-host" in server.call(CHAT, HELLO, 403, headers={"Host": host})["error"]["message"]
    )


def test_listed_names_are_answered(rorqual):
    with Server(rorqual, "--allow-host=Proxy.test", "--allow-host=box.test:8080") as server:
        for host, status in [("proxy.test:443", 200), ("box.test", 200), ("a.box.test", 403)]:
            server.call(MODELS, status=status, headers={"Host": host})


def test_only_named_origins_may_call(rorqual, server):
    page = {"Origin": "http://page.test", "Access-Control-Request-Headers": "x-api-key"}
    server.call(CHAT, HELLO, 403, headers=page)
    with Server(rorqual, "--cors=http://page.test") as shared:
        shared.call(CHAT, HELLO, 403, headers={"Origin": "http://other.test"})
        with shared.open(CHAT, headers=page, method="OPTIONS") as response:
            assert response.status == 204
            assert response.headers["Access-Control-Allow-Origin"] == "http://page.test"
            assert response.headers["Access-Control-Allow-Headers"] == "x-api-key"
