"""Agent libraries finish a task with a tool call. Each test skips without its library."""

import asyncio

import numpy as np
import pytest
from test_server import serving

QUESTION, ANSWER = "What is the weather in Oslo?", "It is 17 degrees and windy in Oslo."
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
both_apis = pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2", "LOGFIRE_SEND_TO_LOGFIRE"):
        monkeypatch.setenv(name, "false")
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "OTEL_SDK_DISABLED"):
        monkeypatch.setenv(name, "true")


@pytest.fixture(scope="module")
def bonsai(shared):
    with serving("-m", shared / "models" / "tiny-bonsai2-ptq1_0.gguf", "--temp", "0", "-n", "200") as server:
        yield server


@pytest.fixture
def get_weather():
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "17 degrees, windy"

    get_weather.cities = cities
    return get_weather


@both_ways
@both_apis
def test_langchain(request, get_weather, responses, stream):
    agents, langchain_openai = pytest.importorskip("langchain.agents"), pytest.importorskip("langchain_openai")
    url = request.getfixturevalue("bonsai").url
    model = langchain_openai.ChatOpenAI(base_url=url, api_key="unused", use_responses_api=responses, streaming=stream)
    state = agents.create_agent(model, [get_weather]).invoke({"messages": [("user", QUESTION)]})
    assert (get_weather.cities, state["messages"][-1].text) == (["Oslo"], ANSWER)


@both_ways
@both_apis
def test_pydantic_ai(request, get_weather, responses, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=request.getfixturevalue("bonsai").url, api_key="unused")
    model = (OpenAIResponsesModel if responses else OpenAIChatModel)("any", provider=provider)
    agent = pydantic_ai.Agent(model, tools=[get_weather])

    async def run():
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return "".join([piece async for piece in result.stream_text(delta=True)])

    assert (asyncio.run(run()), get_weather.cities) == (ANSWER, ["Oslo"])


@both_ways
@both_apis
def test_openai_agents(request, get_weather, responses, stream):
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=request.getfixturevalue("bonsai").url, api_key="unused")
    model = (agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel)("any", client)
    agent = agents.Agent(name="assistant", model=model, tools=[agents.function_tool(get_weather)])

    async def run():
        if not stream:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == ANSWER
        return result.final_output

    assert (asyncio.run(run()), get_weather.cities) == (ANSWER, ["Oslo"])


def test_langchains_embeddings(request):
    langchain_openai = pytest.importorskip("langchain_openai")
    server, texts = request.getfixturevalue("bonsai"), ["one", "two words"]
    embeddings = langchain_openai.OpenAIEmbeddings(
        base_url=server.url, api_key="unused", check_embedding_ctx_length=False
    )
    expected = [item.embedding for item in server.client.embeddings.create(model="any", input=texts).data]
    assert np.array_equal(embeddings.embed_documents(texts), expected)
