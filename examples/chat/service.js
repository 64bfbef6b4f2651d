// Every request that the page makes.
import { DefaultChatTransport } from "ai";
import { EventSourceParserStream } from "eventsource-parser/stream";

const BASE = "/assistant/v1";
// Each customer has their own chat of this name.
export const CHAT = "support";
const token = new URLSearchParams(location.hash.slice(1)).get("token");
// A browser does not load the page again for a link that differs only in its token.
addEventListener("hashchange", () => location.reload());

/** A `fetch` that is signed in, and throws an error with the `status` if the service refuses. */
async function request(url, { headers, ...options } = {}) {
  const response = await fetch(url, { ...options, headers: { ...headers, Authorization: `Bearer ${token}` } });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

const json = async (path, options) => (await request(BASE + path, options)).json();

export const getPage = (cursor) => json(`/chat/${CHAT}/messages${cursor ? `?cursor=${cursor}` : ""}`);
export const getMessage = (id) => json(`/chat/${CHAT}/messages/${id}`);
// A reply's id is its run's.
export const cancel = (id) => json(`/runs/${id}/cancel`, { method: "POST" });
export const resume = (id) => json(`/runs/${id}/resume`, { method: "POST" });

export const transport = new DefaultChatTransport({
  api: `${BASE}/chat`,
  fetch: request,
  // The service has the history, so a photograph is uploaded only once.
  prepareSendMessagesRequest: ({ id, messages }) => ({ body: { id, messages: messages.slice(-1) } }),
});

/** Yields the chat's events: each of its runs, oldest first, and from then on each run that is added or changes. */
export async function* follow(signal) {
  const { body } = await request(`${BASE}/events?conversation=${CHAT}`, { signal });
  const events = body.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream()).getReader();
  for (let next = await events.read(); !next.done; next = await events.read()) {
    yield { event: next.value.event, run: JSON.parse(next.value.data) };
  }
}

/** A few seconds, and not the same for everyone, so that pages do not all return at once after an outage. */
export const retryDelay = () => 1000 + Math.random() * 3000;
