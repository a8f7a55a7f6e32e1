"""The model's Markdown is shown, and its text never becomes anything but text."""

import pytest
from playwright.sync_api import Error, expect

from chatting import say, script_reply, settled

CODE = 'if a < b and c > "&amp;":\n    return 1'
MARKDOWN = f"""# Title

**Bold**, *leaning*, `a<b&amp;`, AT&T &lt;3 and [a link](http://localhost/?a=1&b=2).

3. three
4. four
   - [x] done

| Left | Right |
|:--|--:|
| a<br>b | c |

```python
{CODE}"""


def shown(page, text):
    script_reply(page, text)
    say(page, "Go on.")
    return settled(page).locator(".answer")


def test_markdown_is_built_and_code_is_coloured_even_while_its_fence_is_open(visit, server):
    answer = shown(visit(server), MARKDOWN)
    expect(answer.get_by_role("heading")).to_have_text("Title")
    expect(answer.locator("p")).to_have_text("Bold, leaning, a<b&amp;, AT&T <3 and a link.")
    expect(answer.locator("strong")).to_have_text("Bold")
    expect(answer.get_by_role("link")).to_have_attribute("href", "http://localhost/?a=1&b=2")
    expect(answer.locator("ol")).to_have_attribute("start", "3")
    expect(answer.get_by_role("checkbox")).to_be_checked()
    expect(answer.get_by_role("cell", name="c")).to_have_css("text-align", "right")
    expect(answer.locator(".hljs-keyword").first).to_have_text("if")
    assert answer.locator("pre").text_content() == CODE


def test_formulas_are_shown_as_written(visit, server):
    inline = r"So \(a*b*c \{x\}\), \[ y \\ z \], $$p*q*r$$ and $u*v*w$"
    display = "\\[\na \\\\\n- b\n=\n\\]"
    answer = shown(visit(server), f"{inline} cost $5 *or* $6:\n{display}\nThat is \\(all.")
    expect(answer.locator("p")).to_have_text([f"{inline} cost $5 or $6:", "That is (all."])
    expect(answer.locator("em")).to_have_text(["or"])
    assert answer.locator("pre").text_content() == display


def test_nothing_runs_and_nothing_is_fetched(visit, server):
    page = visit(server)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    pixel = f"{server.url}/pixel"
    markup = [
        "<script>window.ran = 1</script>",
        f'<img src="{pixel}" onerror="window.ran = 1">',
        f'Inline <iframe src="{pixel}"></iframe> <style>* {{display: none}}</style>',
    ]
    others = [
        f"![a whale]({pixel})",
        "[one](javascript:window.ran=1) [two](&#106;avascript:x) [three](data:text/html,x) [4](/x)",
        '```"><img src=x>\n</code><b>\n```',
        "```html\n<b onclick='x'>&lt;</b>\n```",
        "```constructor\nx\n```",
    ]
    answer = shown(page, "\n\n".join(markup + others))
    for text in [*markup, "</code><b>", "<b onclick='x'>&lt;</b>"]:
        expect(answer).to_contain_text(text)
    expect(answer.locator("script, img, iframe, style, b")).to_have_count(0)
    expect(answer.get_by_role("link")).to_have_text(["[image: a whale]"])
    assert page.evaluate("window.ran") is None and pixel not in asked

    say(page, markup[1])
    expect(page.get_by_role("article", name="You").last).to_contain_text(markup[1])
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


def test_text_that_nests_without_end_is_still_shown(visit, server):
    expect(shown(visit(server), ">" * 3000 + " deep")).to_contain_text("deep")


def test_a_build_without_the_libraries_shows_plain_text(visit, server):
    page = visit(server)
    page.route("**/*.min.js", lambda route: route.fulfill(content_type="text/javascript", body=""))
    page.reload()
    assert shown(page, MARKDOWN).text_content() == MARKDOWN
