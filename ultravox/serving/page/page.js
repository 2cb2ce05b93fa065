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
let microphoneIsBusy = false;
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
const isAtBottom = () => page.turns.scrollHeight - page.turns.scrollTop - page.turns.clientHeight < 4;
const resultBoxes = () => [...page.turns.querySelectorAll(".call input")];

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
  // A button that is really disabled loses the keyboard's focus.
  page.send.ariaDisabled = String(Boolean(controller));
  page.stop.ariaDisabled = String(!controller);
  if (page.notice.textContent === BUSY) tell("");
}

function setRecording(finish) {
  finishRecording = finish;
  page.record.textContent = finish ? "Finish" : "Record";
  page.record.ariaLabel = finish ? "Finish recording" : null;
  page.record.ariaPressed = String(Boolean(finish));
}

async function keepRecording() {
  const finish = finishRecording;
  setRecording(null);
  const clip = await finish?.();
  if (clip) setClips([...clips, clip]);
}

async function toggleRecording() {
  if (microphoneIsBusy) return;
  tell("");
  microphoneIsBusy = true;
  try {
    if (finishRecording) await keepRecording();
    else setRecording(await startRecording());
  } catch (error) {
    tell(`The microphone cannot be used (${error.message}). Allow it in the browser, or add a file.`);
  }
  microphoneIsBusy = false;
}

function callCard(call) {
  const result = element("input", { placeholder: "Type its result, then Enter", ariaLabel: "Result", call });
  const shown = JSON.stringify(JSON.parse(call.function.arguments), null, 2);
  const title = element("div", {}, "Calls ", element("strong", {}, call.function.name));
  const onsubmit = (event) => {
    event.preventDefault();
    oneAtATime((signal) => send([result], "", [], signal));
  };
  return element("form", { className: "call", onsubmit }, title, element("pre", {}, shown), result);
}

// Streams the reply to the turns in `added` into the page, and says whether they joined the conversation.
async function answer(added, signal) {
  const words = element("div", { className: "words" });
  const turn = Object.assign(showTurn("assistant", words), { ariaBusy: "true" });
  const reply = { role: "assistant", content: "", tool_calls: [] };
  const history = messages; // Clear makes a new one
  let joins = true;
  try {
    for await (const { delta, finish_reason: reason } of streamReply([...history, ...added], signal)) {
      const follows = isAtBottom();
      words.textContent = reply.content += delta.content ?? "";
      if (delta.reasoning_content) {
        turn.prepend(element("details", {}, element("summary", {}, "Reasoning"), delta.reasoning_content));
      }
      for (const { index, ...call } of delta.tool_calls ?? []) {
        reply.tool_calls[index] = call;
        turn.append(callCard(call));
      }
      if (reason === "length") turn.append(note("Cut off at the token limit, or as a loop."));
      if (reason === "stop" && !reply.content && !delta.withheld_calls) turn.append(note("The model said nothing."));
      if (delta.notice) turn.append(note(delta.notice));
      // The chance of just these words says little of a long answer.
      if (reason === "tool_calls") turn.append(note(`Confidence: ${delta.confidence}`));
      if (follows) scrollDown();
    }
  } catch (error) {
    if (!signal.aborted) {
      turn.remove();
      throw error;
    }
    // Until the reply begins the server may yet refuse the turn, and it would then refuse every later one too.
    joins = Boolean(reply.content || reply.tool_calls.length);
    turn.append(note(joins ? "Stopped." : "Stopped before any reply, so the model will not see that turn."));
  }
  turn.ariaBusy = "false";
  if (joins) history.push(...added, reply);
  return joins;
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

function mistakeIn(text, results) {
  const markers = text.split(MARKER).length - 1;
  if (!text && !clips.length && !results.length) return "Record a clip, add a file or type a message first.";
  if (markers > clips.length) return `${MARKER} marks where a clip goes. Record or add a clip for it, or delete it.`;
  if (markers && markers < clips.length) return `Write ${MARKER} once for each clip, or not at all.`;
  return "";
}

async function userMessage(text, sent) {
  const placed = !text || text.includes(MARKER) ? text : text + ` ${MARKER}`.repeat(sent.length);
  return { role: "user", content: [...(await Promise.all(sent.map(audioPart))), { type: "text", text: placed }] };
}

// Sends what the boxes in `results` hold, and then the user's own turn, if any. If that fails, all is put back.
async function send(results, text, sent, signal) {
  const speaks = Boolean(text || sent.length);
  const closing = speaks ? resultBoxes() : results;
  const added = results.map(({ call, value }) => ({ role: "tool", tool_call_id: call.id, content: value }));
  const shown = results.map(({ call, value }) => showTurn("tool", note(`Result of ${call.function.name}`), value));
  if (speaks) shown.push(showTurn("user", element("div", { className: "words" }, text), ...sent.map(player)));
  for (const box of closing) box.hidden = true;
  tell("");
  try {
    if (speaks) added.push(await userMessage(text, sent));
    // The model goes on once every call of its turn has a result.
    const waits = resultBoxes().some((box) => !box.hidden);
    if (waits) messages.push(...added);
    if (waits || (await answer(added, signal))) for (const box of closing) box.remove();
  } catch (error) {
    for (const turn of shown) {
      release(turn);
      turn.remove();
    }
    page.text.value = [text, page.text.value].filter(Boolean).join("\n");
    setClips([...sent, ...clips]);
    tell(advice(error, sent));
  }
  for (const box of closing) box.hidden = false;
}

async function sendComposed(signal) {
  await keepRecording();
  const [results, text, sent] = [resultBoxes().filter((box) => box.value), page.text.value.trim(), clips];
  if (tell(mistakeIn(text, results))) return;
  page.text.value = "";
  setClips([]);
  await send(results, text, sent, signal);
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
  oneAtATime(sendComposed);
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
page.stop.onclick = () => answering?.abort();
page.clear.onclick = clear;
modelName().then(
  (name) => (page.model.textContent = name),
  (error) => tell(advice(error, [])),
);
