"""What the tests of the page do as a user would."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def configure(page, **fields):
    press(page, "Settings")
    for name, value in fields.items():
        field = page.locator(f"#settings [name={name}]")
        (field.select_option if name == "reasoning_effort" else field.fill)(str(value))
    press(page, "Done")


def settled(page):
    """The last reply, once it has ended."""
    reply = page.get_by_role("article", name="Model").last
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def say(page, text):
    """Sends a message, and returns the request that the page made of it."""
    page.get_by_label("Message", exact=True).fill(text)
    with page.expect_request(CHAT) as sent:
        press(page, "Send")
    return sent.value.post_data_json


def script_reply(page, text, ending="data: [DONE]\n\n"):
    """Has the model say what the demo model cannot."""
    chunk = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
    page.route(CHAT, lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n{ending}"))
