"""Running the server for others: its defaults, names, TLS, and what it tells of itself."""

import http.client
import json
import re
import ssl
import subprocess

import pytest

from serving import CHAT, PATIENCE, Server, events, user, wait_until

STORY = {"messages": [user("Tell me a story.")], "think": False, "ignore_eos": True}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def tuned(rorqual):
    options = ["--temp=0", "--top-k=5", "--top-p=0.5", "--min-p=0.25", "--repeat-penalty=1.5"]
    with Server(rorqual, *options, "-n12", "-a", "coder", "--alias=gpt", "--no-page") as server:
        yield server


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


def test_defaults_hold_until_a_request_says_otherwise(tuned, server):
    stated = {"temperature": 0, "repetition_penalty": 1.5, "max_tokens": 12}
    wild = {"temperature": 9, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
    usual = text_of(tuned.call(CHAT, STORY))
    assert usual == text_of(server.call(CHAT, STORY | stated))
    assert usual != text_of(tuned.call(CHAT, STORY | wild))


@pytest.mark.parametrize("asked, given", [(5, 5), (1000, 12), (-1, 12)])
def test_no_reply_passes_the_cap(tuned, asked, given):
    reply = tuned.call(CHAT, STORY | {"max_tokens": asked})
    assert reply["usage"]["completion_tokens"] == given
    assert reply["choices"][0]["finish_reason"] == "length"


def test_aliases_are_listed_and_the_first_is_its_name(tuned):
    assert [model["id"] for model in tuned.call("/v1/models")["data"]] == ["coder", "gpt"]
    assert [model["name"] for model in tuned.call("/api/tags")["models"]] == ["coder", "gpt"]
    assert tuned.call(CHAT, STORY)["model"] == "coder"


def test_props_and_health_are_llama_cpps(tuned):
    assert tuned.call("/v1/health") == {"status": "ok"}
    props = tuned.call("/props")
    settings = props["default_generation_settings"]
    expected = {"temperature": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.25, "n_predict": 12}
    assert settings["n_ctx"] == 8192 and expected.items() <= settings["params"].items()
    assert (props["total_slots"], props["model_alias"]) == (32, "coder")
    assert "enable_thinking" in props["chat_template"]
    assert "GET" in tuned.call("/props", {}, 405)["error"]["message"]


def test_a_metrics_key_opens_only_the_metrics(rorqual, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# Prometheus\r\nfiled\r\n")
    keys = ["--api-key=main", "--metrics-key=scrape", "--metrics-key-file", tmp_path / "keys"]
    with Server(rorqual, *keys) as server:
        for key, status in [("scrape", 200), ("filed", 200), ("main", 200), ("other", 401)]:
            with server.open("/metrics", headers=bearer(key)) as response:
                assert response.status == status
        for path in ("/v1/models", "/status", "/props"):
            server.call(path, status=401, headers=bearer("scrape"))
        server.call(CHAT, STORY, 401, headers=bearer("scrape"))
        with server.open("/") as page:
            assert page.status == 200


def test_a_metrics_key_alone_guards_the_metrics(rorqual):
    with Server(rorqual, env={"RORQUAL_METRICS_KEY": "scrape"}) as server:
        server.call("/metrics", status=401)
        server.call("/v1/models")


def test_status_shows_requests_but_nothing_to_continue_them_by(server):
    def shown(group):
        return [r for r in server.call("/status")[group] if request.startswith(r["id"])]

    with server.endless() as stream:
        request = stream.headers["X-Request-Id"]
        next(events(stream))
        wait_until(lambda: shown("open")[0]["stage"] == "writing")
        wait_until(lambda: server.call("/status")["running"])  # counted once the step has ended
        status = server.call("/status")
    assert status["running"] >= 1 and status["weights"]["mapped_bytes"] > 10**7
    assert request not in json.dumps(status) and "127.0.0.1" not in json.dumps(status)
    wait_until(lambda: shown("recent"))
    assert shown("recent")[0]["status"] == 499 and not shown("open")


def test_the_page_is_whole_and_confined(server):
    with server.open("/") as response:
        page, headers = response.read().decode(), response.headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    for address in re.findall(r'(?:src|href)="([^#].*?)"', page):
        with server.open(f"/{address}") as part:
            assert part.status == 200, address
    with server.open("/", headers={"If-None-Match": headers["ETag"]}) as again:
        assert (again.status, again.read()) == (304, b"")
    for path in ("/page/", "/page/../page/main.js", "/page/.eslintrc.json", "/v1"):
        server.call(path, status=404)
    server.call("/", {}, 405)
    server.call("/", status=403, headers={"Host": "rebound.test"})


def test_with_no_page_the_root_still_answers_ollamas_heartbeat(tuned):
    with tuned.open("/", method="HEAD") as response:
        assert response.status == 200
    assert tuned.call("/") == {"status": "ok"}
    tuned.call("/page/main.js", status=404)


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Origin": "http://localhost:1"}, 200),
        ({"Origin": "https://proxy.test", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://localhost:2"}, 403),
        ({"Origin": "http://localhost:2", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://rebound.test", "Host": "rebound.test"}, 403),
    ],
)
def test_only_the_servers_own_page_may_call_it(server, headers, status):
    server.call("/tokenize", {"prompt": "a"}, status, headers={"Host": "localhost:1"} | headers)


def make_certificate(folder, name, *key_options):
    files = folder / f"{name}.crt", folder / f"{name}.key"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *(key_options or ["-nodes"])]
    command = ["openssl", "req", "-x509", *subject, *key, "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


def tls_options(certificate, key):
    return ["--ssl-cert-file", certificate, "--ssl-key-file", key]


def test_tls_carries_streams_refusals_and_cancellations(rorqual, tmp_path):
    certificate, key = make_certificate(tmp_path, "own")
    trust = ssl.create_default_context(cafile=certificate)
    both = tmp_path / "saved on windows.pem"
    text = certificate.read_bytes() + key.read_bytes()
    both.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))

    def post(path, body):
        client = http.client.HTTPSConnection(
            "127.0.0.1", server.port, context=trust, timeout=PATIENCE
        )
        client.request("POST", path, json.dumps(body), {"Connection": "close"})
        return client

    with Server(rorqual, *tls_options(both, both), "-c1M", "--keep-alive=0.05") as server:
        assert server.url.startswith("https://")
        with post(CHAT, STORY | {"stream": True, "max_tokens": 5}).getresponse() as response:
            assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"
        with post("/none", {"a": "b" * 10**5}).getresponse() as response:
            assert json.load(response)["error"]["type"] == "not_found_error"
        post(CHAT, STORY).close()
        server.expect(f"{CHAT} 499 ")
        with pytest.raises((http.client.HTTPException, ConnectionError)):
            server.call("/health")


def test_a_faulty_certificate_never_opens_the_server(rorqual, tmp_path):
    certificate, key = make_certificate(tmp_path, "own")
    for options, words in [
        (["--ssl-cert-file", certificate], "needs both"),
        (tls_options(key, certificate), "own.key has no certificate"),
        (tls_options(certificate, make_certificate(tmp_path, "other")[1]), "not the certificate's"),
        (tls_options(*make_certificate(tmp_path, "locked", "-passout", "pass:word")), "passphrase"),
    ]:
        assert words in rorqual.refusal("serve", "--port=0", *options, status=2)
