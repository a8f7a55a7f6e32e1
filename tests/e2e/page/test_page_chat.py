"""The page's chat, against the demo model."""

import json

import pytest
from playwright.sync_api import expect

from chatting import CHAT, configure, press, say, script_reply, settled
from serving import Server, wait_until

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def page(visit, server):
    page = visit(server)
    configure(page, temperature=0)
    return page


def answer(page):
    return settled(page).locator(".answer")


def test_reasoning_is_folded_and_the_answer_is_not(page):
    say(page, "What is 478 + 256?")
    expect(answer(page)).to_have_text("478 + 256 = 734.")
    expect(page.get_by_text("Ones: 8 + 6 = 14")).to_be_hidden()
    page.get_by_text("Thought for").click()
    expect(page.get_by_text("Ones: 8 + 6 = 14")).to_be_visible()
    expect(settled(page)).to_contain_text("tokens/s")
    press(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "478 + 256 = 734."


def test_settings_and_history_are_sent_and_outlast_a_reload(page):
    configure(page, system="Be brief.", reasoning_effort="none", max_tokens=3, top_p=0.5)
    say(page, "Hello!")
    expect(settled(page)).to_contain_text("Cut off at the limit")
    first = answer(page).text_content()
    page.reload()
    expect(answer(page)).to_have_text(first)
    sent = say(page, "Again.")
    assert [m["content"].strip() for m in sent.pop("messages")] == [
        "Be brief.",
        "Hello!",
        first.strip(),
        "Again.",
    ]
    settings = {"reasoning_effort": "none", "max_tokens": 3, "temperature": 0, "top_p": 0.5}
    assert sent == settings | {"stream": True}


def test_a_reply_streams_goes_on_unseen_and_can_be_stopped(visit, rorqual):
    with Server(rorqual, "-c1M", "--no-think") as server:
        page = visit(server)
        endless = {"ignore_eos": True}
        page.route(CHAT, lambda r: r.continue_(post_data=r.request.post_data_json | endless))
        say(page, "Tell me a story about a dragon.")
        expect(page.locator("[aria-busy=true] .answer")).to_contain_text("dragon")
        press(page, "New chat")
        expect(page.get_by_role("article")).to_have_count(0)
        page.get_by_role("link", name="Tell me a story").click()
        expect(page.get_by_role("button", name="Stop")).to_be_visible()
        page.keyboard.press("Escape")
        expect(settled(page)).to_contain_text("Stopped")
        wait_until(lambda: server.metrics()["requests_running"] == 0)
        page.reload()
        expect(answer(page)).to_contain_text("dragon")


def test_an_edit_or_a_retry_keeps_the_old_version(page):
    say(page, "What is 47 + 38?")
    expect(answer(page)).to_have_text("47 + 38 = 85.")
    press(page, "Edit")
    page.get_by_label("Edited message").fill("What is 12 + 30?")
    page.keyboard.press("Enter")
    expect(answer(page)).to_have_text("12 + 30 = 42.")
    with page.expect_request(CHAT) as again:
        press(page, "Retry")
    assert [m["content"] for m in again.value.post_data_json["messages"]] == ["What is 12 + 30?"]
    expect(settled(page)).to_contain_text("2 / 2")
    page.get_by_role("article", name="You").get_by_label("Previous version").click()
    expect(answer(page)).to_have_text("47 + 38 = 85.")


def test_tabs_share_conversations_and_deleting_asks_first(page, server):
    other = page.context.new_page()
    other.goto(server.url)
    say(page, "Hello!")
    settled(page)
    other.get_by_role("link", name="Hello!").click()
    expect(answer(other)).to_contain_text("tiny-v4")
    page.once("dialog", lambda question: question.dismiss())
    press(page, "Delete Hello!")
    expect(page.get_by_role("link", name="Hello!")).to_be_visible()
    page.once("dialog", lambda question: question.accept())
    press(page, "Delete Hello!")
    for tab in (page, other):
        expect(tab.get_by_role("link", name="Hello!")).to_have_count(0)
        expect(tab.get_by_role("article")).to_have_count(0)


def test_failures_are_told_and_lose_nothing(page):
    say(page, "word " * 9000)
    expect(settled(page)).to_contain_text("maximum context length is 8192")
    press(page, "New chat")
    error = json.dumps({"error": {"message": "the GPU fell off"}})
    for ending, words in [("", "connection was lost"), (f"data: {error}\n\n", "GPU fell off")]:
        script_reply(page, "So far", ending)
        say(page, "Hello!")
        expect(settled(page)).to_contain_text(words)
        expect(answer(page)).to_have_text("So far")


def test_the_key_is_asked_for_and_kept_only_as_long_as_wanted(visit, rorqual):
    with Server(rorqual, "--api-key=clé", "--temp=0") as server:
        page = visit(server)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_text("did not accept")).to_be_visible()
        page.keyboard.press("Escape")
        press(page, "Enter the key")
        page.get_by_label("API key").fill(" clé ")
        page.keyboard.press("Enter")
        say(page, "What is 47 + 38?")
        expect(answer(page)).to_have_text("47 + 38 = 85.")
        page.reload()
        page.get_by_role("link", name="Status").click()
        expect(page.locator("#clients")).to_contain_text('env_key = "RORQUAL_API_KEY"')
        assert "clé" not in page.content() + json.dumps(
            page.context.storage_state(), ensure_ascii=False
        )
        press(page, "Settings")
        press(page, "Forget the key")
        expect(page.get_by_label("API key")).to_be_visible()


def test_the_keyboard_is_enough(page):
    def tab_back_to(name):
        target = page.get_by_role("button", name=name, exact=True).last
        for _ in range(20):
            page.keyboard.press("Shift+Tab")
            if target.evaluate("button => button === document.activeElement"):
                return page.keyboard.press("Enter")
        raise AssertionError(f"{name} cannot be reached")

    page.reload()
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.type("Hello!")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Hi!")
    page.keyboard.press("Enter")
    settled(page)
    tab_back_to("Edit")
    expect(page.get_by_label("Edited message")).to_have_value("Hello!\nHi!")
    page.keyboard.press("Escape")
    tab_back_to("New chat")
    expect(page.get_by_role("article")).to_have_count(0)
    tab_back_to("Settings")
    expect(page.get_by_label("System prompt")).to_be_focused()


def test_nothing_is_wider_than_a_phone(visit, server):
    page = visit(server, **PHONE)
    script_reply(page, f"{'w' * 300}\n\n```\n{'x ' * 300}\n```\n\n{'|wide' * 40}|\n{'|-' * 40}|")
    say(page, "y" * 300)
    expect(answer(page).locator("table")).to_be_visible()
    fits = "box => box.scrollWidth <= 360"
    assert page.locator("html").evaluate(fits) and page.locator("#scroller").evaluate(fits)
    expect(page.get_by_role("button", name="New chat")).to_be_hidden()
    press(page, "Conversations")
    press(page, "New chat")
    expect(page.get_by_role("button", name="New chat")).to_be_hidden()
    page.get_by_role("link", name="Status").click()
    expect(page.locator("#clients")).to_contain_text("opencode")
    assert page.locator("html").evaluate(fits) and page.locator("#status").evaluate(fits)


def test_it_follows_dark_mode(page):
    for scheme, colour in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(16, 23, 29)")]:
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
