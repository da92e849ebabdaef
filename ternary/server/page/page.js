// Text reaches the page only as text nodes, so nothing that a model writes can become HTML.

const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Markdown: fenced code, headings, `code` and **bold**. The rest reads well as it is written.

const FENCE = /^( *)(`{3,}|~{3,}(?!~))([^`]*)$/;
const HEADING = /^#{1,6} /;
const INLINE = /((?<!`)`[^`]+`(?!`)|(?<![\w*)\]])\*\*[^\s*][^*]*(?<!\s)\*\*(?!\w))/;
const CHARACTERS_PER_MS = 200;

function appendInline(parent, text) {
  text.split(INLINE).forEach((part, index) => {
    if (index % 2 === 0) parent.append(part);
    else if (part[0] === "`") parent.append(element("code", {}, part.slice(1, -1)));
    else appendInline(parent.appendChild(element("strong")), part.slice(2, -2));
  });
}

function codeBlock(language, pre) {
  const copy = element("button", { hidden: !navigator.clipboard }, "Copy"); // plain HTTP has one only on localhost
  copy.onclick = async () => {
    copy.textContent = await navigator.clipboard.writeText(pre.textContent).then(() => "Copied", () => "Not copied");
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  };
  return element("figure", {}, element("figcaption", {}, language, copy), pre);
}

/** Shows text as it arrives. A line is formatted once, when it ends, and is not touched again. */
class Markdown {
  root = element("div");
  text = "";
  #line = null;
  #fence = null;
  #unshown = "";
  #timer = null;

  write(text) {
    if (!text) return;
    this.text += text;
    this.#unshown += text;
    // Laying out a longer text takes the browser longer, so it is done less often: the model needs the CPU.
    this.#timer ??= setTimeout(() => this.#show(), this.text.length / CHARACTERS_PER_MS);
  }

  end() {
    this.#show();
    if (this.#line) this.#endLine();
  }

  #show() {
    for (const piece of this.#unshown.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      this.#line ??= (this.#fence?.pre ?? this.root).appendChild(element("span", { className: "line" }));
      if (!this.#fence) this.#line.dir = "auto";
      this.#line.append(piece);
      if (piece.endsWith("\n")) this.#endLine();
    }
    this.#unshown = "";
    this.#timer = null;
    follow();
  }

  #endLine() {
    const line = this.#line, fence = this.#fence;
    this.#line = null;
    const text = line.textContent;
    const [, indent, marks, language] = text.match(FENCE) ?? [];
    if (fence && marks?.startsWith(fence.marks) && !language.trim() && indent.length < fence.indent.length + 4) {
      line.remove();
      this.#fence = null;
    } else if (fence) {
      line.textContent = text.startsWith(fence.indent) ? text.slice(fence.indent.length) : text;
    } else if (marks) {
      this.#fence = { indent, marks, pre: element("pre", { tabIndex: 0 }) };
      line.replaceWith(codeBlock(language.trim(), this.#fence.pre));
    } else {
      line.replaceChildren();
      line.classList.toggle("heading", HEADING.test(text));
      appendInline(line, text.replace(HEADING, ""));
    }
  }
}

// The server

function fail(message) {
  throw new Error(message);
}

function inWords(error) {
  if (error.code !== "context_length_exceeded") return `The server reported an error: ${error.message}`;
  return `The model's context is full: ${error.message}. Start a new chat, or send a shorter message.`;
}

async function request(path, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  const key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim())); // a header holds bytes
  if (key) headers.set("Authorization", `Bearer ${key}`);
  const response = await fetch(path, { ...options, headers })
    .catch(() => fail("The server cannot be reached. Check that it is still running, then send again."));
  if (response.ok) return response;
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    fail(key ? "The server refused that API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null); // a proxy's errors may not be JSON
  fail(inWords(body?.error?.message ? body.error : { message: `status ${response.status}` }));
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) fail("The connection to the server was lost before the reply ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) fail(inWords(chunk.error));
      yield chunk;
    }
  }
}

async function showModel() {
  const { data } = await (await request("v1/models")).json();
  $("model").textContent = data[0].id;
  document.title = `${data[0].id} · ternary`;
}

// The conversation

class Reply {
  reasoning = new Markdown();
  answer = new Markdown();
  #fold = element("details", { hidden: true }, element("summary", {}, "Reasoning"), this.reasoning.root);
  root = element("article", { ariaLabel: "Model", ariaBusy: "true" }, this.#fold, this.answer.root);
  #ending = {};
  #speed = null;

  add({ choices: [choice], timings }) {
    this.reasoning.write(choice?.delta?.reasoning_content);
    this.answer.write(choice?.delta?.content);
    if (this.reasoning.text) this.#fold.hidden = false;
    if (choice?.finish_reason) this.#ending = choice;
    this.#speed = timings?.predicted_per_second ?? this.#speed;
  }

  end() {
    this.reasoning.end();
    this.answer.end();
    const { loop, finish_reason } = this.#ending;
    const cut = finish_reason === "length";
    if (loop) this.note(`The model fell into a loop, repeating itself${cut ? ", and the reply was cut short" : ""}.`);
    else if (cut) this.note("The reply was cut short: it reached the token limit or the end of the model's context.");
    if (this.#speed) this.note(`${this.#speed.toFixed(1)} tokens/s`);
    this.root.ariaBusy = "false";
  }

  note(text) {
    this.root.append(element("p", { className: "note" }, text));
  }
}

let conversation = [];
let running = null; // the AbortController of the reply that is being written

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#send, #stop")) $("message").focus();
  $("send").disabled = Boolean(running);
  $("stop").hidden = !running;
}

function requestBody(text) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  return JSON.stringify({
    messages: [...system, ...conversation, { role: "user", content: text }],
    temperature: $("temperature").value ? $("temperature").valueAsNumber : undefined,
    stream: true,
    stream_options: { include_usage: true },
  });
}

async function send(text) {
  const question = element("article", { className: "question", ariaLabel: "You", dir: "auto" }, text);
  const reply = new Reply(), controller = new AbortController(), { signal } = controller;
  let failed = false;
  $("message").value = $("error").textContent = "";
  $("log").append(question, reply.root);
  setRunning(controller);
  following = true;
  follow();
  try {
    const response = await request("v1/chat/completions", { method: "POST", body: requestBody(text), signal });
    $("key-form").hidden = true;
    showModel().catch(() => {}); // the server may have been started again with another
    for await (const chunk of chunks(response)) reply.add(chunk);
  } catch (error) {
    failed = !signal.aborted;
    if (failed) showError(error);
  }
  setRunning(null);
  if (!question.isConnected) return; // a new chat has begun
  reply.end();
  if (signal.aborted) reply.note("Stopped.");
  const content = reply.answer.text, reasoning = reply.reasoning.text;
  if (content.trim() && !failed) {
    conversation.push({ role: "user", content: text });
    conversation.push({ role: "assistant", content, reasoning_content: reasoning || undefined });
  } else {
    // The message goes back to be sent again, ahead of anything that has been typed since.
    $("message").value = [text, $("message").value].filter(Boolean).join("\n\n");
    const reason = failed ? "This reply broke off" : "The model gave no answer";
    reply.note(`${reason}, so this turn is left out of the conversation.`);
    if (!content && !reasoning && (failed || signal.aborted)) [question, reply.root].forEach((part) => part.remove());
  }
}

function showError(error) {
  $("error").textContent = error.message;
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("show-settings").ariaExpanded = String(shown);
}

// The view follows the reply, once a frame, unless the reader has scrolled up.

const scroller = $("scroller");
let following = true, lastTop = 0, frame = 0;

function follow() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  });
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  following = scrollHeight - scrollTop - clientHeight < 4 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
};

// Controls

// Safari ends a composition before its last key arrives, and marks that key only with this code.
const isComposing = (event) => event.isComposing || event.keyCode === 229;

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  if (matchMedia("(pointer: coarse)").matches) return; // a phone has no Shift+Enter for a new line
  event.preventDefault();
  $("composer").requestSubmit();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !isComposing(event)) running?.abort();
};

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("message").value.trim()) return;
  if (!$("temperature").validity.valid) showSettings(true);
  if ($("temperature").reportValidity()) send($("message").value);
};

$("key-form").onsubmit = (event) => {
  event.preventDefault();
  $("error").textContent = "";
  showModel().then(() => {
    $("key-form").hidden = true;
    $("message").focus();
  }, showError);
};

$("new-chat").onclick = () => {
  running?.abort();
  conversation = [];
  $("log").replaceChildren();
  $("error").textContent = "";
  $("message").focus();
};

$("stop").onclick = () => running?.abort();
$("show-settings").onclick = () => showSettings($("settings").hidden);

showModel().catch(showError);
