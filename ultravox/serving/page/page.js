// The conversation lives here, and goes to the server whole with each turn. All text is shown as text, never as HTML.
import { audioPart, modelName, streamReply } from "./api.js";
import { startRecording } from "./microphone.js";

const MARKER = "<|audio|>";
const BUSY = "The model is still answering. Wait for it, or press Stop.";
const SHORTEN = "Send a shorter clip or message, or press Clear to start a new conversation.";
const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));

let messages = [];
let clips = []; // the files of the next turn
let finishRecording = null;
let answering = null; // the AbortController of the reply that is on its way

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const player = (clip) => element("audio", { controls: true, src: URL.createObjectURL(clip) });
const note = (text) => element("div", { className: "note" }, text);
const tell = (text) => (page.notice.textContent = text);
const scrollDown = () => (page.turns.scrollTop = page.turns.scrollHeight);

function release(holder) {
  for (const audio of holder.querySelectorAll("audio")) URL.revokeObjectURL(audio.src);
}

function showTurn(role, ...children) {
  const turn = page.turns.appendChild(element("article", { className: `turn ${role}` }, ...children));
  scrollDown();
  return turn;
}

function setClips(files) {
  clips = files;
  release(page.clips);
  page.clips.replaceChildren(
    ...clips.map((clip) => {
      const onclick = () => setClips(clips.filter((other) => other !== clip));
      return element("li", {}, player(clip), clip.name, element("button", { type: "button", onclick }, "Remove"));
    }),
  );
}

function setAnswering(controller) {
  answering = controller;
  page.send.disabled = Boolean(controller);
  page.stop.disabled = !controller;
  if (page.notice.textContent === BUSY) tell("");
}

function setRecording(finish) {
  finishRecording = finish;
  page.record.textContent = finish ? "Finish recording" : "Record";
  page.record.ariaPressed = String(Boolean(finish));
}

async function keepRecording() {
  const finish = finishRecording;
  setRecording(null);
  const clip = await finish?.();
  if (clip) setClips([...clips, clip]);
}

async function toggleRecording() {
  tell("");
  page.record.disabled = true;
  try {
    if (finishRecording) await keepRecording();
    else setRecording(await startRecording());
  } catch (error) {
    tell(`The microphone cannot be used (${error.message}). Allow it in the browser, or add a file.`);
  }
  page.record.disabled = false;
}

function callCard(call) {
  const result = element("input", { placeholder: "Type its result, then Enter", ariaLabel: "Result" });
  const shown = JSON.stringify(JSON.parse(call.function.arguments), null, 2);
  const title = element("div", {}, "Calls ", element("strong", {}, call.function.name));
  const onsubmit = (event) => {
    event.preventDefault();
    sendResult(call, result);
  };
  return element("form", { className: "call", onsubmit }, title, element("pre", {}, shown), result);
}

// Streams the reply to `added` into the page. If it fails, the conversation is left as it was.
async function answer(added, signal) {
  const words = element("div", { className: "words" });
  const turn = Object.assign(showTurn("assistant", words), { ariaBusy: "true" });
  const reply = { role: "assistant", content: "", tool_calls: [] };
  const history = messages; // Clear makes a new one
  try {
    for await (const { delta, finish_reason: reason } of streamReply([...history, added], signal)) {
      words.textContent = reply.content += delta.content ?? "";
      if (delta.reasoning_content) {
        turn.prepend(element("details", {}, element("summary", {}, "Reasoning"), delta.reasoning_content));
      }
      for (const { index, ...call } of delta.tool_calls ?? []) {
        reply.tool_calls[index] = call;
        turn.append(callCard(call));
      }
      if (reason === "length") turn.append(note("Cut off at the token limit, or as a loop."));
      if (reason === "stop" && !reply.content) turn.append(note("The model said nothing."));
      scrollDown();
    }
  } catch (error) {
    if (!signal.aborted) {
      turn.remove();
      throw error;
    }
    turn.append(note("Stopped."));
  }
  turn.ariaBusy = "false";
  history.push(added, reply);
}

function advice(error, sent) {
  if (error.code === "invalid_audio") {
    const name = sent[error.param.split(".").at(-1)]?.name ?? "A clip";
    return `${name} is empty, damaged or not audio. Remove it, then record again or add another file.`;
  }
  if (["audio_too_long", "request_too_large", "context_length_exceeded"].includes(error.code)) {
    return `${error.message} ${SHORTEN}`;
  }
  if (error instanceof TypeError) return "The server does not answer. Start ultravox demo again, then press Send.";
  return error.message;
}

function mistakeIn(text) {
  const markers = text.split(MARKER).length - 1;
  if (!text && !clips.length) return "Record a clip, add a file or type a message first.";
  if (markers > clips.length) return `${MARKER} marks where a clip goes. Record or add a clip for it, or delete it.`;
  if (markers && markers < clips.length) return `Write ${MARKER} once for each clip, or not at all.`;
  return "";
}

async function sendTurn(signal) {
  await keepRecording();
  const text = page.text.value.trim();
  const sent = clips;
  if (tell(mistakeIn(text))) return;
  const shown = showTurn("user", element("div", { className: "words" }, text), ...sent.map(player));
  page.text.value = "";
  setClips([]);
  try {
    const placed = !text || text.includes(MARKER) ? text : text + ` ${MARKER}`.repeat(sent.length);
    const content = [...(await Promise.all(sent.map(audioPart))), { type: "text", text: placed }];
    for (const unanswered of page.turns.querySelectorAll(".call input")) unanswered.remove();
    await answer({ role: "user", content }, signal);
  } catch (error) {
    release(shown);
    shown.remove();
    page.text.value = [text, page.text.value].filter(Boolean).join("\n");
    setClips([...sent, ...clips]);
    tell(advice(error, sent));
  }
}

async function oneAtATime(work) {
  if (answering) return tell(BUSY);
  setAnswering(new AbortController());
  try {
    await work(answering.signal);
  } finally {
    setAnswering(null);
  }
}

// The model goes on once every call of its turn has a result.
function sendResult(call, input) {
  return oneAtATime(async (signal) => {
    const added = { role: "tool", tool_call_id: call.id, content: input.value };
    const shown = showTurn("tool", note(`Result of ${call.function.name}`), input.value);
    const card = input.parentElement;
    input.remove();
    tell("");
    try {
      if (page.turns.querySelector(".call input")) messages.push(added);
      else await answer(added, signal);
    } catch (error) {
      shown.remove();
      card.append(input);
      tell(advice(error, []));
    }
  });
}

async function clear() {
  answering?.abort();
  messages = [];
  release(page.turns);
  page.turns.replaceChildren();
  page.text.value = "";
  tell("");
  await keepRecording();
  setClips([]);
}

page.composer.onsubmit = (event) => {
  event.preventDefault();
  oneAtATime(sendTurn);
};
page.text.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) page.composer.onsubmit(event);
};
page.files.onchange = () => {
  setClips([...clips, ...page.files.files]);
  page.files.value = "";
  tell("");
};
page.attach.onclick = () => page.files.click();
page.record.onclick = toggleRecording;
page.stop.onclick = () => answering.abort();
page.clear.onclick = clear;
page.model.textContent = await modelName();
