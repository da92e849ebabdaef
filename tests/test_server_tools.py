"""Tools and reasoning through the `openai` client, in chat and in responses."""

import json

import pytest
from test_server import TWO_KEYS, serving, toward_empty_keys

openai = pytest.importorskip("openai")
pytest.importorskip("openai.types.responses")
pydantic = pytest.importorskip("pydantic")

from openai.types.responses import ResponseStreamEvent  # noqa: E402


def function(name, description, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "description": description, "parameters": parameters}


WEATHER = function("get_weather", "Get the weather in a city.", city={"type": "string"})
LIGHT = function("set_light", "Set it.", on={"type": "boolean"})
RESULTS = {"Oslo": "17 degrees, windy", "Lima": "24 degrees, sunny"}


class Chat:
    """A conversation that gives back the client's own objects, as an agent does."""

    def __init__(self, server, stream, question):
        self.client, self.stream, self.history = server.client, stream, [{"role": "user", "content": question}]

    def ask(self, tool, forced=False, **request):
        """The reasoning, the answer, and the calls as (id, name, arguments)."""
        request |= {"model": "any", "messages": self.history, "tools": [{"type": "function", "function": tool}]}
        request |= {"tool_choice": {"type": "function", "function": {"name": tool["name"]}}} if forced else {}
        if self.stream:
            request["tools"] = [{"type": "function", "function": tool | {"strict": True}}]  # as the helper demands
            with self.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                reply = stream.get_final_completion()
        else:
            reply = self.client.chat.completions.create(**request)
        (choice,) = reply.choices
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        self.history.append(choice.message)
        self.counts = reply.usage.prompt_tokens, reply.usage.completion_tokens_details.reasoning_tokens
        return getattr(choice.message, "reasoning_content", ""), choice.message.content or "", calls

    def tell(self, call_id, result):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": result})


class Responses(Chat):
    def ask(self, tool, forced=False, **request):
        request |= {"model": "any", "input": self.history, "tools": [{"type": "function", **tool}]}
        request |= {"tool_choice": {"type": "function", "name": tool["name"]}} if forced else {}
        reply = self.client.responses.create(**request, stream=self.stream)
        reply = checked_stream(reply) if self.stream else reply
        assert type(reply).model_validate(reply.to_dict()).status == "completed"
        self.history += reply.output
        self.counts = reply.usage.input_tokens, reply.usage.output_tokens_details.reasoning_tokens
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [(item.call_id, item.name, item.arguments) for item in reply.output if item.type == "function_call"]
        return reasoning, reply.output_text, calls

    def tell(self, call_id, result):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": result})


EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def checked_stream(stream):
    """The last event's response, once the events are seen to have OpenAI's shapes and to add up to it."""
    events = [EVENT.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    reply = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{reply.status}")
    for index, item in enumerate(reply.output):
        first, *middle, last = (event for event in events if getattr(event, "output_index", None) == index)
        assert (first.type, first.item.id, last.item) == ("response.output_item.added", item.id, item)
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in middle if event.type.endswith(".delta")) == text
    return reply


every_way = pytest.mark.parametrize("way", [(api, stream) for api in (Chat, Responses) for stream in (False, True)])


@pytest.fixture(scope="module")
def server():
    with serving("--temp", "0", "-n", "200", "-c", "2048") as server:
        yield server


@pytest.fixture(scope="module")
def bonsai(shared):
    with serving("-m", shared / "models" / "tiny-bonsai2-ptq1_0.gguf", "--temp", "0", "-n", "200") as server:
        yield server


@every_way
def test_a_forced_call_and_its_result(server, demo, way):
    api, stream = way
    talk, tools = api(server, stream, "Light on."), [{"type": "function", "function": LIGHT}]
    options = {"tools": tools, "temperature": 0, "parallel_tool_calls": False}
    expected = demo.chat(talk.history, tool_choice="set_light", **options)
    _, text, ((call_id, name, arguments),) = talk.ask(LIGHT, forced=True, parallel_tool_calls=False)
    assert (text, name, arguments) == ("", "set_light", expected.tool_calls[0].arguments)
    assert json.loads(arguments) in ({"on": True}, {"on": False}) and talk.counts[0] == len(expected.prompt_tokens)

    talk.tell(call_id, "The light is on.")
    history = [talk.history[0], expected.message, {"role": "tool", "content": "The light is on."}]
    expected = demo.chat(history, tool_choice="none", regex="[A-Za-z ]{5,20}", **options)
    assert talk.ask(LIGHT, tool_choice="none", extra_body={"regex": "[A-Za-z ]{5,20}"}) == ("", expected.text, [])
    assert talk.counts[0] == len(expected.prompt_tokens)


@every_way
def test_a_model_reasons_calls_and_answers(bonsai, way):
    api, stream = way
    talk = api(bonsai, stream, "What is the weather in Oslo?")
    reasoning, text, ((call_id, name, arguments),) = talk.ask(WEATHER)
    assert (reasoning, text, name) == ("I should call get_weather for this.", "", "get_weather") and talk.counts[1]
    talk.tell(call_id, RESULTS[json.loads(arguments)["city"]])
    assert talk.ask(WEATHER) == ("I have the result, so I can answer.", "It is 17 degrees and windy in Oslo.", [])


@every_way
def test_parallel_calls(bonsai, way):
    api, stream = way
    for parallel, cities in ((True, ["Oslo", "Lima"]), (False, ["Oslo"])):
        _, _, calls = api(bonsai, stream, "What is the weather in Oslo and Lima?").ask(
            WEATHER, parallel_tool_calls=parallel
        )
        assert [json.loads(arguments)["city"] for _, _, arguments in calls] == cities
        assert len({call_id for call_id, _, _ in calls}) == len(cities)


def test_each_choice_has_the_tools(server):
    request = {"messages": [{"role": "user", "content": "Light."}], "tools": [{"type": "function", "function": LIGHT}]}
    reply = server.client.chat.completions.create(
        model="", n=2, tool_choice="required", parallel_tool_calls=False, **request
    )
    assert [(c.message.content, c.message.tool_calls[0].function.name) for c in reply.choices] == [
        (None, "set_light")
    ] * 2


def test_reasoning_is_turned_off_or_bounded(bonsai):
    def reasoning_tokens(**fields):
        request = {"messages": [{"role": "user", "content": "What is music?"}], "max_tokens": 30, **fields}
        _, reply = bonsai.post(request, "/v1/chat/completions")
        assert reply["choices"][0]["message"]["content"] or not fields
        return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]

    off = {"enable_thinking": False}
    assert [
        reasoning_tokens(**each) for each in (off, {"chat_template_kwargs": off}, {"reasoning_effort": "none"})
    ] == [0] * 3
    assert 0 < reasoning_tokens(reasoning_budget=3) < reasoning_tokens()
    reply = bonsai.client.responses.create(
        model="", input="What is music?", reasoning={"effort": "none"}, max_output_tokens=5
    )
    assert [item.type for item in reply.output] == ["message"]


def test_a_final_assistant_message_is_continued(server, demo):
    messages = [{"role": "user", "content": "What is water?"}, {"role": "assistant", "content": "Water is a"}]
    expected = demo.chat(messages, temperature=0, max_tokens=8)
    assert demo.detokenize(expected.prompt_tokens).endswith("Water is a")
    reply = server.client.chat.completions.create(model="", messages=messages, max_tokens=8)
    assert reply.choices[0].message.content == expected.text


def test_a_response_is_the_chat_that_says_the_same(server, demo):
    messages = [{"role": "system", "content": "Be brief.\n\nBe kind."}, {"role": "user", "content": "What is water?"}]
    expected = demo.chat(messages, temperature=1.2, seed=4, max_tokens=12)
    parts = [{"type": "input_text", "text": "What is water?"}]
    request = {"model": "", "instructions": "Be brief.", "temperature": 1.2, "max_output_tokens": 12, "store": False}
    request |= {"input": [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]}
    request |= {"include": ["reasoning.encrypted_content"], "extra_body": {"seed": 4}}
    with server.client.responses.stream(**request) as stream:
        streamed = checked_stream(server.client.responses.create(**request, stream=True))
        assert [event.snapshot for event in stream if event.type == "response.output_text.delta"][-1] == expected.text
    for reply in (server.client.responses.create(**request), streamed):
        assert (reply.output_text, reply.usage.input_tokens) == (expected.text, len(expected.prompt_tokens))
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_response_fits_its_format_or_fails(server, demo):
    class Verdict(pydantic.BaseModel):
        wet: bool

    assert isinstance(server.client.responses.parse(model="", input="Wet?", text_format=Verdict).output_parsed, Verdict)
    text = {"format": {"type": "json_schema", "schema": TWO_KEYS}}
    bias = {"logit_bias": toward_empty_keys(demo), "temperature": 0}
    with pytest.raises(openai.APIError, match="does not fit the JSON schema"):
        list(server.client.responses.create(model="", input="a", text=text, stream=True, extra_body=bias))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}, "input_image"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
        ({"input": [{"type": "reasoning", "summary": [], "encrypted_content": "x"}]}, "encrypted_content"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]}, "call_id"),
        ({"input": None}, "input"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"n": 2}, "'n'"),
    ],
)
def test_what_a_response_cannot_do_is_refused_by_name(server, fields, cause):
    status, reply = server.post({"input": "Hello", **fields}, "/v1/responses")
    assert status == 400 and cause in reply["error"]["message"]
