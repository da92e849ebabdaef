"""The chat page in Chromium: against the real server, and a scripted one for what the demo cannot be made to say."""

import contextlib
import json
import queue
import random
import re
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import DEMO, ROOT
from test_server import serving

from ternary import LLM

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright (pip install playwright)")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
expect = playwright.expect

PATIENCE = 60  # seconds
DONE = b"data: [DONE]\n\n"
HTML = '<img src=x onerror="alert(1)"><script>alert(1)</script>&amp;'


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def delta(text, field="content"):
    return event({"choices": [{"delta": {field: text}, "finish_reason": None}]})


def ending(reason="stop", **fields):
    last = event({"choices": [], "usage": {}, "timings": {"predicted_per_second": 12.34}})
    return event({"choices": [{"delta": {}, "finish_reason": reason, **fields}]}) + last + DONE


def user(text):
    return {"role": "user", "content": text}


class Scripted(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.steps, self.requests, self.hung_up = queue.Queue(), [], threading.Event()

    def play(self, *steps):
        """A number is a status, bytes are written, "wait" waits for the page to hang up, and None ends the reply."""
        for step in steps:
            self.steps.put(step)

    def say(self, *texts):
        self.play(200, b"".join(map(delta, texts)) + ending(), None)


class Handler(SimpleHTTPRequestHandler):
    def __init__(self, *arguments):
        super().__init__(*arguments, directory=ROOT / "ternary" / "server" / "page")

    def do_GET(self):
        if self.path != "/v1/models":
            return super().do_GET()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": HTML}]}).encode())

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        while step := self.server.steps.get(timeout=PATIENCE):
            if isinstance(step, int):
                self.send_response(step)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
            elif step == "wait":
                with contextlib.suppress(ConnectionError):
                    self.rfile.read()
                return self.server.hung_up.set()
            else:
                self.wfile.write(step)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:  # it turns off Chromium's background networking itself
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def page(tab):
    yield tab
    assert not tab.page_errors()


@pytest.fixture(scope="module")
def scripted():
    with Scripted() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def script(scripted, page):
    scripted.steps, scripted.requests, scripted.hung_up = queue.Queue(), [], threading.Event()
    page.goto(f"http://127.0.0.1:{scripted.server_port}/")
    return scripted


def send(page, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")
    return page.get_by_role("article", name="Model").last


def finish(page):
    page.wait_for_selector("#send:enabled", timeout=PATIENCE * 1000)


def ask(page, text):
    reply = send(page, text)
    finish(page)
    return reply


def answer(reply):
    return reply.locator("> div").text_content()


def notes(reply):
    return reply.locator(".note").all_text_contents()


def test_with_the_real_server(page):
    key, question = "sésame", "List three facts about water."
    with LLM(DEMO, n_ctx=64, n_threads=1) as llm:
        expected = llm.chat([{"role": "system", "content": "Be brief."}, user(question)], temperature=0)
    with serving("--api-key", key, "-t", "1", "-c", "64") as server:
        address = f"http://127.0.0.1:{server.port}/"
        page.goto(address)
        alert = page.get_by_role("alert")
        expect(alert).to_have_text("This server needs an API key.")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(alert).to_have_text("The server refused that API key.")
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading")).to_have_text(f"ternary {DEMO.stem}")
        expect(page.get_by_label("API key")).to_be_hidden()

        page.get_by_role("button", name="Settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0")
        reply = ask(page, question)
        assert answer(reply) == expected.text.replace("**", "")
        assert re.fullmatch(r"The reply was cut short: .*\|\d+\.\d tokens/s", "|".join(notes(reply)))

        ask(page, "Tell me more.")
        expect(alert).to_contain_text("The model's context is full")
        assert page.input_value("#message") == "Tell me more."
    ask(page, "Still there?")
    expect(alert).to_contain_text("The server cannot be reached")
    assert page.input_value("#message") == "Still there?"
    assert page.get_by_role("article").count() == 2
    assert all(request.url.startswith(address) for request in page.requests())
    assert not [message.text for message in page.console_messages() if "Content Security Policy" in message.text]


def test_streaming_with_folded_reasoning(page, script):
    reply = send(page, "Hello")
    script.play(200, delta("Let me think.", "reasoning_content"))
    expect(reply.locator("summary")).to_be_visible()
    expect(reply.get_by_text("Let me think.")).to_be_hidden()
    reply.locator("summary").press("Enter")
    expect(reply.get_by_text("Let me think.")).to_be_visible()
    rest = delta(" 水")
    inside = rest.index("水".encode()) + 1
    script.play(delta("Water is") + rest[:inside])
    expect(reply.locator("> div")).to_have_text("Water is")
    script.play(rest[inside:] + ending(), None)
    finish(page)
    assert (answer(reply), notes(reply)) == ("Water is 水", ["12.3 tokens/s"])

    script.say("Yes")
    assert ask(page, "Sure?").locator("summary").is_hidden()
    said = {"role": "assistant", "content": "Water is 水", "reasoning_content": "Let me think."}
    assert script.requests[1] == {  # with no temperature or system prompt, so that the server's defaults hold
        "messages": [user("Hello"), said, user("Sure?")],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_stop_and_new_chat(page, script):
    for stop in (page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")):
        script.hung_up.clear()
        script.play(200, delta("So far"), "wait")
        reply = send(page, "Go")
        expect(reply).to_contain_text("So far")
        send(page, "Not while it writes")
        stop()
        finish(page)
        assert script.hung_up.wait(PATIENCE)
        assert (answer(reply), notes(reply)) == ("So far", ["Stopped."])
        assert page.input_value("#message") == "Not while it writes"
        expect(page.locator("#message")).to_be_focused()
    assert script.requests[1]["messages"] == [user("Go"), {"role": "assistant", "content": "So far"}, user("Go")]

    script.hung_up.clear()
    script.play(200, "wait")
    with page.expect_response("**/completions"):
        send(page, "Too soon")
    page.keyboard.press("Escape")
    finish(page)
    assert script.hung_up.wait(PATIENCE)
    assert (page.input_value("#message"), page.get_by_role("article").count()) == ("Too soon", 4)

    script.hung_up.clear()
    script.play(200, delta("Old"), "wait")
    expect(send(page, "Go")).to_contain_text("Old")
    page.get_by_role("button", name="New chat").click()
    finish(page)
    assert script.hung_up.wait(PATIENCE)
    script.say("New")
    ask(page, "Afresh")
    assert script.requests[-1]["messages"] == [user("Afresh")]
    assert page.get_by_role("article").count() == 2


def test_errors_give_the_message_back(page, script):
    cases = [
        ([429, b'{"error": {"message": "too many wait"}}'], "The server reported an error: too many wait", 0),
        ([502, b"<h1>Bad Gateway</h1>"], "The server reported an error: status 502", 0),
        ([200, delta("Half") + event({"error": {"message": HTML}})], f"The server reported an error: {HTML}", 1),
        ([200, delta("Half")], "The connection to the server was lost before the reply ended.", 2),
        ([200, delta("Hmm", "reasoning_content") + ending("length")], "", 3),
    ]
    for steps, message, replies in cases:
        send(page, " My\nquestion")
        page.fill("#message", "typed since")
        script.play(*steps, None)
        finish(page)
        assert page.text_content("#error") == message
        assert page.input_value("#message") == " My\nquestion\n\ntyped since"
        assert page.get_by_text("left out of the conversation").count() == replies
    assert page.get_by_text("Half").count() == 2
    assert [request["messages"] for request in script.requests] == [[user(" My\nquestion")]] * len(cases)


def test_a_loop_is_noted(page, script):
    for reason, end in (("length", ", and the reply was cut short."), ("stop", ".")):
        script.play(200, delta("la la") + ending(reason, loop={"start": 0, "period": 1, "repeats": 96}), None)
        assert notes(ask(page, "Sing")) == [f"The model fell into a loop, repeating itself{end}", "12.3 tokens/s"]


def test_markdown_however_it_is_split(page, script):
    code = "def f(**a):\n\n\treturn `x` # **y**\n```\n"
    text = (
        "## Title\nUse `a ** b` or **`c` now**, not 2**3 + 4**5.\n"
        f"````python\n{code}````\n1. Then:\n   ~~~\n   if x:\n     y\n   ~~~\n```\nnever closed"
    )
    generator = random.Random(0)
    cuts = [sorted(generator.sample(range(len(text)), 25)) for _ in range(2)]
    shown = set()
    for cut in ([], range(len(text)), *cuts):
        script.say(*(text[start:end] for start, end in zip([0, *cut], [*cut, None], strict=True)))
        reply = ask(page, "Code")
        shown.add(reply.inner_html())
    assert len(shown) == 1
    assert reply.locator("> div > .line").all_text_contents() == [
        "Title\n",
        "Use a ** b or c now, not 2**3 + 4**5.\n",
        "1. Then:\n",
    ]
    assert reply.locator(".heading, strong, code").all_text_contents() == ["Title\n", "a ** b", "c now", "c"]
    assert reply.locator("pre").all_text_contents() == [code, "if x:\n  y\n", "never closed"]
    assert script.requests[-1]["messages"][-2]["content"] == text
    reply.locator("pre").first.select_text()
    assert page.evaluate("getSelection().toString()").rstrip() == code.rstrip()
    reply.get_by_role("button", name="Copy").first.click()
    expect(reply.locator("figcaption").first).to_have_text("pythonCopied")
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == code.splitlines()


def test_text_is_never_html(page, script):
    text = f"{HTML}\n# {HTML}\n`{HTML}` **{HTML}**\n```{HTML}\n{HTML}\n```\n"
    script.play(200, delta(text, "reasoning_content") + delta(text) + ending(), None)
    assert ask(page, HTML).text_content().count(HTML) == 12
    expect(page.locator("#model")).to_have_text(HTML)
    assert page.get_by_role("article", name="You").text_content() == HTML
    assert page.locator("body img, body script").count() == 0


def test_keyboard(page, script):
    expect(page.get_by_role("textbox", name="Message")).to_be_focused()
    page.keyboard.press("Enter")  # nothing to send
    page.keyboard.type("a")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("b")
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        page.dispatch_event("#message", "keydown", {"key": "Enter", **composing})
    assert page.input_value("#message") == "a\nb"

    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter", "Tab", "Tab", "Tab", "-", "1"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Settings", expanded=True).press("Enter")
    page.press("#message", "Enter")
    expect(page.get_by_role("spinbutton", name="Temperature")).to_be_focused()  # shown again, as it is below 0
    page.get_by_label("Temperature").fill("0.25")
    script.say("Fine")
    page.get_by_role("button", name="Send").press("Enter")
    finish(page)
    assert [(request["messages"], request["temperature"]) for request in script.requests] == [([user("a\nb")], 0.25)]
    expect(page.locator("#message")).to_be_focused()


def test_a_long_reply_is_appended_and_followed(page, script):
    at_end = "scroller.scrollTop > 0 && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"
    reply = send(page, "Go on")
    page.evaluate("""() => {
        window.written = 0;
        const count = ({ addedNodes }) => addedNodes.forEach((node) => (written += node.textContent.length));
        new MutationObserver((changes) => changes.forEach(count)).observe(log, { childList: true, subtree: true });
    }""")
    pieces = ["A **short**", " line.\n"] * 500
    script.play(200, b"".join(map(delta, pieces)) + delta("Middle\n"))
    expect(reply).to_contain_text("Middle")
    page.wait_for_function(at_end)
    page.evaluate("scroller.scrollTop = 100; new Promise(requestAnimationFrame)")
    script.play(b"".join(map(delta, pieces)) + ending(), None)
    finish(page)
    page.evaluate("new Promise(requestAnimationFrame)")
    assert page.evaluate("scroller.scrollTop") == 100
    assert answer(reply).count("A short line.\n") == 1000
    assert page.evaluate("written") < 4 * len(answer(reply))


def test_a_phone_in_dark_mode(browser, scripted):
    phone = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True, "color_scheme": "dark"}
    with contextlib.closing(browser.new_page(**phone)) as page:
        page.goto(f"http://127.0.0.1:{scripted.server_port}/")
        wide = "w" * 200
        scripted.say(f"{wide}\n`{wide}`\n```{wide}\n{wide}\n```")
        send(page, wide)
        assert page.input_value("#message") == wide + "\n"
        page.get_by_role("button", name="Settings").tap()
        page.get_by_role("button", name="Send").tap()
        finish(page)
        assert page.evaluate("[document.documentElement.scrollWidth, scroller.scrollWidth]") == [320, 320]
        for control in page.locator("header button, #settings label, #message, #send").all():
            expect(control).to_be_in_viewport(ratio=1)
        colours = page.evaluate("['backgroundColor', 'color'].map((name) => getComputedStyle(document.body)[name])")
        background, text = ([int(part) for part in re.findall(r"\d+", colour)] for colour in colours)
        assert max(background) < 50 and min(text) > 200
