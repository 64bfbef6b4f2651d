// The turns around a run: what the user said, what the model replied, and how each call ended.
import { conversationPath, nullIfMissing } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { t } from "./language.js";
import { button, chip, longText, standing, time } from "./parts.js";
import { runHref } from "./route.js";
import { ATTACHMENTS, OUTCOMES, UNTRUSTED_PROMPT } from "./words.js";

const FIRST_TURNS = 5;
const MORE_TURNS = 20;

export class Conversation {
  #api;
  #poller;
  /** How many pages are wanted before and after the first, which has the run in its middle. */
  #wanted = { next: 0, later: 0 };
  #loaded = { turns: [], version: null };

  constructor(api, poller) {
    this.#api = api;
    this.#poller = poller;
  }

  /** Returns the function that applies what was found. A transcript is large, so a list says whether it has changed. */
  async prepare(run, signal) {
    const { runs: lines } = await this.#api.get("runs", { conversation: run.conversation }, signal);
    const version = JSON.stringify([lines, this.#wanted, run]);
    if (version === this.#loaded.version) return null;
    const read = (params) => this.#api.get(conversationPath(run.conversation), params, signal).catch(nullIfMissing);
    const first = await read({ around: run.id, limit: FIRST_TURNS });
    const [earlier, later] = await Promise.all([
      this.#beyond(first, "next", (cursor) => read({ cursor, limit: MORE_TURNS })),
      this.#beyond(first, "later", (after) => read({ after, limit: MORE_TURNS })),
    ]);
    const pages = [...earlier.toReversed(), first, ...later];
    const turns = pages.flatMap((page) => page?.runs ?? []);
    return () => (this.#loaded = { turns, next: pages[0]?.next, later: pages.at(-1)?.later, version });
  }

  async #beyond(first, side, read) {
    const pages = [first];
    while (pages.length <= this.#wanted[side] && pages.at(-1)?.[side]) pages.push(await read(pages.at(-1)[side]));
    return pages.slice(1);
  }

  view(run, timeline) {
    const more = (side, label) => {
      const show = () => {
        this.#wanted[side] += 1;
        this.#poller.now();
      };
      return this.#loaded[side] && h("li.more", { key: `more ${side}` }, button(label, show));
    };
    const { turns } = this.#loaded;
    const shown = turns.length ? turns : [{ ...run, messages: messagesOf(run) }];
    return h("ol.turns", null, [
      more("next", t("Show earlier turns")),
      ...shown.map((turn) => turnView(turn, turn.id === run.id && timeline)),
      more("later", t("Show later turns")),
    ]);
  }
}

/** For a run whose conversation cannot be reached by its name. */
const messagesOf = ({ prompt, last_text }) => [
  { role: "user", content: [{ type: "text", text: prompt }] },
  { role: "assistant", content: [{ type: "text", text: last_text }] },
];

/** Only the chosen run has a `timeline`. */
function turnView(turn, timeline) {
  const which = timeline ? h("strong", null, t("This run")) : h("a", { href: runHref(turn.id) }, t("Open run"));
  return h(
    "li.turn",
    { key: turn.id, class: timeline ? "chosen panel" : null },
    h("p.line", null, standing(turn), turn.untrusted && chip(UNTRUSTED_PROMPT), time(turn.created, moment), which),
    turn.messages.map(({ role, content }) => content.map((block) => blockView(role, block))),
    timeline,
  );
}

function blockView(role, block) {
  if (block.type === "call") return h("p.called", null, h("code", null, block.name), chip(OUTCOMES[block.outcome]));
  const who = h("span.who", null, role === "user" ? t("User") : t("Model"));
  const said =
    block.type === "text"
      ? block.text && longText("p", block.text)
      : h("p", null, chip([ATTACHMENTS[block.type], "plain"]));
  return said && h(".said", { class: role }, who, said);
}
