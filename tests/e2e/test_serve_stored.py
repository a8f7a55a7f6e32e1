"""Going on from a stored response, by previous_response_id or item_reference."""

import openai
import pytest

from serving import WEATHER, Server, user

RESPONSES = "/v1/responses"
SETTINGS = {"temperature": 0, "think": True, "tools": [{"type": "function"} | WEATHER]}
OSLO = user("What is the weather in Oslo?")


def ask(server, request, stream=False, **options):
    request = SETTINGS | request
    if stream:
        return server.stream(RESPONSES, request)[-1]["response"]
    return server.call(RESPONSES, request, **options)


def result_of(response):
    call = response["output"][-1]
    return {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain, 4 C"}


def gist(response):
    return response["usage"]["input_tokens"], [item.get("content") for item in response["output"]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_conversation_is_the_one_sent_whole(server, stream):
    first = ask(server, {"input": OSLO["content"], "instructions": "Not carried on."}, stream)
    assert first["store"] is True and first["previous_response_id"] is None
    history = [OSLO, *first["output"], result_of(first)]
    whole = ask(server, {"input": history, "store": False})
    second = ask(server, {"input": history[-1:], "previous_response_id": first["id"]}, stream)
    assert gist(second) == gist(whole) and second["previous_response_id"] == first["id"]

    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    referring = ask(server, {"input": [OSLO, *references, result_of(first)]})
    assert gist(referring) == gist(whole)

    history += [*second["output"], user("Hello!")]
    for previous in (second, referring):
        third = ask(server, {"input": "Hello!", "previous_response_id": previous["id"]})
        assert gist(third) == gist(ask(server, {"input": history}))


def test_the_sdk_hears_that_a_response_was_not_stored(server):
    responses = openai.OpenAI(base_url=server.url + "/v1", api_key="none").responses
    first = responses.create(model="m", input="Hello!", store=False, max_output_tokens=1)
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(model="m", input="Hello!", previous_response_id=first.id)
    assert refusal.value.code == "previous_response_not_found"
    for item in (first.output[0].id, "", "msg_x", "msg_x0"):
        error = ask(server, {"input": [{"type": "item_reference", "id": item}]}, status=400)
        assert "item_reference" in error["error"]["message"]


def test_responses_are_kept_apart_by_key_and_within_a_bound(rorqual):
    ann, bob = {"Authorization": "Bearer ann"}, {"x-api-key": "bob"}
    short = {"input": "Hello!", "max_output_tokens": 1, "tools": []}
    with Server(rorqual, "--api-key=ann", "--api-key=bob", "--store-ram=8K") as server:

        def goes_on(response, headers, status):
            request = short | {"previous_response_id": response["id"], "store": False}
            ask(server, request, headers=headers, status=status)

        anns = ask(server, short, headers=ann)
        goes_on(anns, bob, 400)
        ask(server, {"input": [{"id": anns["output"][0]["id"]}]}, headers=bob, status=400)
        padded = short | {"input": [user("Hello!") | {"padding": "." * 2000}]}
        bobs = [ask(server, padded, headers=bob) for _ in range(5)]
        goes_on(bobs[0], bob, 400)
        goes_on(bobs[-1], bob, 200)
        goes_on(anns, {"x-api-key": "ann"}, 200)
