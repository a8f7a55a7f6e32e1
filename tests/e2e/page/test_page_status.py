"""The page's status view."""

import json
import re
import subprocess

import tomllib
from playwright.sync_api import expect

from serving import Server, user

PROSE = "It is a truth that she said, and he did not know what to think of it. "


def test_plots_requests_and_memory_follow_the_server(visit, rorqual):
    with Server(rorqual, "-c1M", "--show-misses") as server:
        page = visit(server, "#status")
        expect(page.locator("#weights")).to_contain_text(re.compile(r"from the files[\d.]+ MiB"))
        for system in ("Be brief.", "Be kind."):
            server.chat([{"role": "system", "content": system}, user(PROSE)], max_tokens=1)
        expect(page.locator("#requests")).to_contain_text("in the system text")
        with server.endless() as stream:
            row = page.get_by_role("row").filter(has_text=stream.headers["X-Request-Id"][:8])
            expect(row).to_contain_text("writing")
            speed = page.get_by_role("figure").filter(has_text="Generating")
            expect(speed.locator("strong")).to_have_text(re.compile("[1-9]"))
            expect(speed.locator(".line")).to_have_attribute("d", re.compile(r"^M[\d., ]+h0$"))
        expect(row).to_contain_text("cancelled")
        expect(page.locator("#plots")).to_contain_text(
            re.compile(r"Cached share.*% since the start")
        )
    expect(page.get_by_text("The server cannot be reached.")).to_be_visible()
    with Server(rorqual, "--port", server.port, "--alias=another"):
        expect(page.locator("#clients")).to_contain_text("another")
        expect(page.locator("#trouble")).to_be_hidden()


def test_agents_settings_parse_and_name_this_server(visit, rorqual):
    name = 'it\'s "$(odd)" <b>'
    with Server(rorqual, "--alias", name) as server:
        page = visit(server, "#status")
        expect(page.locator("#clients pre")).to_have_count(3)
        shell, toml, opencode = page.locator("#clients pre").all_text_contents()
    exported = subprocess.check_output(["sh", "-c", f"{shell}\nenv"], text=True).splitlines()
    assert {
        f"ANTHROPIC_BASE_URL={server.url}",
        f"ANTHROPIC_MODEL={name}",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS=8192",
    } <= set(exported)
    codex = tomllib.loads(toml)
    assert (codex["model"], codex["model_context_window"]) == (name, 8192)
    assert codex["model_providers"]["rorqual"]["base_url"] == f"{server.url}/v1"
    provider = json.loads(opencode)["provider"]["rorqual"]
    assert provider["options"]["baseURL"] == f"{server.url}/v1"
    assert provider["models"][name]["limit"]["context"] == 8192
