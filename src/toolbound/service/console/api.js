// Requests to the service, for one token. Whatever goes wrong becomes a `Problem` in words that an operator can use.
import { t } from "./language.js";
import { parse } from "./json.js";
import { refusal } from "./refusals.js";

const BASE = new URL("../v1/", import.meta.url);
const TIMEOUT_MS = 60_000;
// After so long the operator is told that an answer is overdue. It may still come.
const OVERDUE_MS = 8000;

export class Problem extends Error {
  /** `status` is 0 if there was no response. `detail` is the service's own explanation, for a developer. */
  constructor(message, status, detail) {
    super(message);
    this.detail = detail;
    this.status = status;
  }
}

export const runPath = (id) => `runs/${encodeURIComponent(id)}`;
export const conversationPath = (name) => `conversations/${encodeURIComponent(name)}`;

/** Parameters that are empty are left out. */
export function query(params) {
  const given = Object.entries(params).filter(([, value]) => value);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export class Api {
  #token;
  #onRefused;
  #onOverdue;
  #overdue = new Set();

  /** Without a `token`, the application's cookie says who asks. `onOverdue` tells that `delay` has changed. */
  constructor(token, onRefused, onOverdue) {
    this.#token = token;
    this.#onRefused = onRefused;
    this.#onOverdue = onOverdue;
  }

  /** A problem for as long as the answer to some request is overdue. */
  get delay() {
    return this.#overdue.size ? new Problem(t("The service is not answering."), 0) : null;
  }

  get(path, params, signal) {
    return this.#send(path + query(params), {}, signal);
  }

  post(path, body) {
    return this.#send(path, { method: "POST", body: JSON.stringify(body) });
  }

  /** Follows `next` for at most so many `pages`, or until there are `enough` runs. */
  async list(path, params, signal, { pages, enough = Infinity }) {
    const found = { runs: [], next: params.cursor };
    do {
      const page = await this.get(path, { ...params, cursor: found.next }, signal);
      found.runs.push(...page.runs);
      found.next = page.next;
    } while (found.next && --pages > 0 && found.runs.length < enough);
    return found;
  }

  async #send(path, options, signal) {
    // With a cookie, the type shows the service that no other site has made this request. So a GET has it too.
    const headers = {
      "Content-Type": "application/json",
      ...(this.#token && { Authorization: `Bearer ${this.#token}` }),
    };
    const either = AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), signal].filter(Boolean));
    const timer = setTimeout(() => this.#overdue.add(timer) && this.#onOverdue(), OVERDUE_MS);
    let response, text;
    try {
      response = await fetch(new URL(path, BASE), { ...options, headers, signal: either });
      text = await response.text();
    } catch {
      throw new Problem(t("The service cannot be reached."), 0);
    } finally {
      clearTimeout(timer);
      if (this.#overdue.delete(timer)) this.#onOverdue();
      signal?.throwIfAborted();
    }
    if (response.status === 401) this.#onRefused();
    return bodyOf(response, text);
  }
}

function bodyOf({ ok, status }, text) {
  let body;
  try {
    body = parse(text);
  } catch {
    // A proxy's error page, or its sign-in page.
    body = null;
  }
  if (ok && body) return body;
  if (typeof body?.detail === "string") throw new Problem(refusal(status, body.detail), status, body.detail);
  if (status === 500) throw new Problem(refusal(status), status);
  throw new Problem(t("The service did not answer. Something in between sent HTTP {status}.", { status }), status);
}

/** For `catch`, where it is no fault that the thing has been erased. */
export function nullIfMissing(error) {
  if (error.status === 404) return null;
  throw error;
}
