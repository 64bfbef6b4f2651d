// The turns around a run: what the user said, what the model replied, and how each call ended.
import { nullIfMissing } from "./api.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { t } from "./language.js";
import { button, chip, longText, standing, time } from "./parts.js";
import { runHref } from "./route.js";
import { OUTCOMES, UNTRUSTED_PROMPT } from "./words.js";

const FIRST_TURNS = 5;
const MORE_TURNS = 20;
const ATTACHMENTS = { image: t("Picture"), document: t("Document") };

export class Conversation {
  #api;
  #poller;
  #wanted = FIRST_TURNS;
  #loaded = { turns: [], hasMore: false, version: null };

  constructor(api, poller) {
    this.#api = api;
    this.#poller = poller;
  }

  /** Returns the function that applies what was found. A transcript is large, so a list says whether it has changed. */
  async prepare(run, signal) {
    const { runs: lines } = await this.#api.get("runs", { conversation: run.conversation }, signal);
    // Enough turns to reach back to the run, and to the two before it.
    const wanted = Math.max(this.#wanted, lines.findIndex(({ id }) => id === run.id) + 3);
    const version = JSON.stringify([lines, wanted, run]);
    if (version === this.#loaded.version) return null;
    const [path, turns] = [`conversations/${encodeURIComponent(run.conversation)}`, []];
    let page = {};
    do {
      const params = { limit: Math.min(wanted - turns.length, MORE_TURNS), cursor: page.next };
      page = await this.#api.get(path, params, signal).catch(nullIfMissing);
      turns.unshift(...(page?.runs ?? []));
    } while (page?.next && turns.length < wanted);
    return () => (this.#loaded = { turns, hasMore: Boolean(page?.next), version });
  }

  view(run, timeline) {
    const { turns, hasMore } = this.#loaded;
    const showMore = () => {
      this.#wanted = turns.length + MORE_TURNS;
      this.#poller.now();
    };
    const items = turns.map((turn) => turnView(turn, turn.id === run.id && timeline));
    const more = hasMore && h("li.more", { key: "more turns" }, button(t("Show earlier turns"), showMore));
    // A run that lies further back than the loaded turns comes first, with the gap after it.
    const alone = !turns.some(({ id }) => id === run.id) && turnView({ ...run, messages: messagesOf(run) }, timeline);
    return h("ol.turns", null, [alone, more, ...items]);
  }
}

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
