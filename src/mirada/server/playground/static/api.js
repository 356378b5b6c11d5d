// Talks to the server. Paths are relative, so a proxy may put the page under a prefix.

let key = "";

export const useKey = (value) => (key = value);
export const hasKey = () => key !== "";
export const address = (path) => new URL(path, document.baseURI).href;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function send(path, body, signal) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy's error may be no JSON
  throw new Refusal(reply?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export const json = async (path, body, signal) => (await send(path, body, signal)).json();

/** The values of a stream of server-sent events. Throws if it ends early. */
export async function* events(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
}
