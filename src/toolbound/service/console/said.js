// What was said around a card's call: the words that led to it, and all that has been said since.
import { h } from "./dom.js";
import { count } from "./format.js";
import { t } from "./language.js";
import { chip, isLong, longText } from "./parts.js";
import { ATTACHMENTS, OUTCOMES } from "./words.js";

/** A bare "yes" means nothing without so many turns before it. */
export const TURNS_BEFORE = 2;

const linesOf = (messages) =>
  messages
    .flatMap(({ role, content }) => content.map((block) => ({ ...block, role })))
    .filter((line) => line.type !== "text" || line.text);
const isWords = (line) => line.type !== "call";
const messagesOf = (turns) => turns.flatMap((turn) => turn.messages);

/** Splits the conversation at the request and at the call. */
export function saidAround({ run, call }, { turns, hasGap }) {
  const at = turns.findIndex(({ id }) => id === run.id);
  if (at < 0) return null;
  const [request, ...own] = turns[at].messages;
  const lastWith = (test) =>
    own.findLastIndex(({ content }) => content.some((block) => block.type === "call" && test(block)));
  const found = call ? lastWith(({ id }) => id === call.id) : own.length - 1;
  // A sub-agent's call is in none of the messages. The call of that sub-agent stands for it.
  const end = (found < 0 ? lastWith(() => true) : found) + 1;
  return {
    hasGap,
    before: linesOf(messagesOf(turns.slice(Math.max(at - TURNS_BEFORE, 0), at))).filter(isWords),
    attached: linesOf([request]).filter((line) => line.type !== "text"),
    between: linesOf(own.slice(0, end)).filter(isWords),
    since: [...linesOf(own.slice(end)).filter(isWords), ...linesOf(messagesOf(turns.slice(at + 1)))],
  };
}

/** `isRepeat` says that the page shows the request already. It is then left out, unless more was said. */
export function saidView({ run, said }, isRepeat) {
  const request = [
    longText("blockquote", run.prompt || t("(no text)")),
    isLong(run.prompt) && h("p.caption", null, t("Characters in all: {n}", { n: count(run.prompt.length) })),
  ];
  if (!said)
    return [request, h("p.note.wary", null, t("The conversation cannot be read. The user may have said more."))];
  const { before, attached, between, since, hasGap } = said;
  if (isRepeat && ![before, attached, between, since].flat().length) return null;
  const hasWritten = since.some((line) => line.role === "user");
  return [
    before.length > 0 && h(".before", null, lines(before)),
    request,
    attached.length + between.length > 0 && h(".between", null, lines([...attached, ...between])),
    since.length > 0 &&
      h(
        ".since",
        { class: hasWritten ? "note wary" : null },
        h("strong", null, hasWritten ? t("The user has written again") : t("Said since")),
        hasGap && h("p", null, t("These are only the latest turns. The run's conversation has them all.")),
        lines(since),
      ),
  ];
}

/** What does not fit scrolls, and starts at its end, since the last words count most. */
function lines(found) {
  const mayScroll = found.length > 4 || isLong(found.map(({ text }) => text).join("\n"));
  return [
    h(".lines", { tabindex: mayScroll && "0" }, h("ol", null, found.map(lineView))),
    mayScroll && h("p.caption", null, t("Messages in all: {n}", { n: count(found.filter(isWords).length) })),
  ];
}

function lineView({ role, type, text, name, outcome }) {
  const content =
    type === "call"
      ? [h("code", null, name), " ", chip(OUTCOMES[outcome])]
      : (text ?? chip([ATTACHMENTS[type], "plain"]));
  return h("li", { class: role }, h("span.who", null, role === "user" ? t("User") : t("Model")), h("p", null, content));
}
