// Calls the server's chat completions, as any other client would.

export async function audioPart(blob) {
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    // A recording's own type may hold a comma, which would end the URL's head.
    reader.readAsDataURL(new Blob([blob], { type: "application/octet-stream" }));
  });
  return { type: "audio_url", audio_url: { url } };
}

function refusal(body) {
  return Object.assign(new Error(body.error.message), { code: body.error.code, param: body.error.param });
}

// A proxy in front of the server may answer with a page of its own.
async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (body?.error?.message) throw refusal(body);
  throw new Error(`The server answered with the error ${response.status}. Check that it is running, then try again.`);
}

// Yields each chunk's only choice.
export async function* streamReply(messages, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ messages, stream: true }),
    signal,
  }).then(checked);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (unread + piece.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const body = JSON.parse(event.slice("data: ".length));
      if (body.error) throw refusal(body);
      yield body.choices[0];
    }
  }
  throw new TypeError("The reply broke off.");
}

export async function modelName() {
  return (await (await fetch("v1/models").then(checked)).json()).data[0].id;
}
