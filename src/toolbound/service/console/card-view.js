// How a card looks. Closing one changes neither its size nor its place, except on a phone, where it folds.
import { lateCancel } from "./cancelling.js";
import { controls } from "./card-controls.js";
import { h } from "./dom.js";
import { callerOf, moment } from "./format.js";
import { readable } from "./json.js";
import { t } from "./language.js";
import { advice, chip, failure, fields, longText, time } from "./parts.js";
import { answerForm, questionView } from "./question.js";
import { capsView, isRoutine, sourcesView } from "./reasons.js";
import { runHref } from "./route.js";
import { saidView } from "./said.js";
import { DOUBTS, OUTCOMES, STOPS, UNTRUSTED_PROMPT, WAS_UNKNOWN, endingOf } from "./words.js";

const KINDS = {
  approve: [t("Needs approval"), "wary"],
  respond: [t("Needs a result"), "busy"],
  settle: OUTCOMES.unknown,
  resume: [STOPS.api_error[0], "bad"],
};

/** On a run's own page the caller and the request stand beside the card, so `withRun` is off. */
export function cardView(card, cards, session, { withRun }) {
  const { id, kind, run, call, verdict } = card;
  const isOverCap = call?.reasons?.includes("over_cap");
  const state = {
    class: verdict ? "closed" : isOverCap ? "bad over-cap" : KINDS[kind][1],
    "aria-busy": card.isBusy && "true",
  };
  return h(
    "article.card",
    { key: id, id, tabindex: "-1", "aria-labelledby": `${id}-title`, ...state },
    h(
      "header",
      null,
      h(withRun ? "h2" : "h3", { id: `${id}-title` }, call ? h("code", null, call.name) : t("The run has stopped")),
      chip(kind === "resume" ? endingOf(run) : call.question ? [t("Needs an answer"), "busy"] : KINDS[kind]),
      isOverCap && chip([t("Over the cap"), "bad"]),
      run.untrusted && chip(UNTRUSTED_PROMPT),
      withRun &&
        h(
          "p.about",
          null,
          h("span", null, callerOf(run)),
          time(run.created),
          h("a", { href: runHref(run.id) }, t("Open run")),
        ),
    ),
    verdict && h("p.gist", null, gist(card)),
    h(
      ".body",
      null,
      h(".context", null, saidView(card, !withRun), why(card)),
      h(
        ".subject",
        null,
        subject(card),
        call?.sources && [h("strong", null, t("Where the values came from")), sourcesView(call)],
      ),
    ),
    call && capsView(call),
    card.earlier && earlierWrites(card.earlier),
    h(
      ".foot",
      null,
      h(".controls", null, controls(card, cards, session), h("", { role: "alert" }, problem(card))),
      h(".verdict", { class: verdict?.tone }, h("p", { role: "status" }, verdict?.text), verdict && afterword(card)),
    ),
  );
}

/** All that a folded card shows of its subject. */
const gist = ({ run, call }) => (call?.input ? readable(call.input).replace(/\s+/g, " ") : run.prompt).slice(0, 200);

function problem({ problem }) {
  const details =
    problem?.detail && h("details", null, h("summary", null, t("For a developer")), longText("p", problem.detail));
  return problem && h(".note.bad", null, h("p", null, problem.message), details);
}

/** First of all, an operator must learn that what they asked for did not happen. */
function afterword({ verdict, now, taken, problem }) {
  const miss = problem?.isRefusal ? t("Your decision was not taken.") : taken === "cancel" && now && lateCancel(now);
  const detail = verdict.detail?.slice(0, 300);
  return (miss || detail) && h("p.afterword", { title: detail }, miss && h("strong.bad", null, miss), " ", detail);
}

function reasonView(reason, earlier) {
  const outcomes = earlier?.map(({ call }) => call.outcome) ?? [];
  if (reason === "earlier_unknown" && !outcomes.includes("unknown")) {
    if (outcomes.includes("ok"))
      return h("p.note.bad", null, t("An earlier call of this tool took effect. This may do it twice."));
    if (outcomes.length) return h("p.dim", null, t("It was held because of an earlier call, which took no effect."));
    return h("p.note.wary", null, WAS_UNKNOWN);
  }
  return h(
    isRoutine(reason) ? "p.dim" : reason === "over_cap" ? "p.note.bad" : "p.note.wary",
    null,
    DOUBTS[reason] ?? reason,
  );
}

function why({ kind, run, call, earlier }) {
  if (kind === "resume") return advice(run);
  if (kind === "settle") {
    return [
      h(
        "p.note.bad.todo",
        null,
        t("This write may or may not have taken effect. Look it up in the system that it writes to, and say which."),
      ),
      call.result && longText("p.dim", `${t("The model was told:")} ${call.result}`),
    ];
  }
  if (call.isStranded) {
    return h(
      "p.note.bad",
      null,
      t("It was approved, but its tool is gone. Deny it, or have a developer restore the tool."),
    );
  }
  return [
    call.question ? questionView(call) : call.reasons.map((reason) => reasonView(reason, earlier)),
    call.cause && h(".note.wary.cause", null, h("strong", null, t("Why it waits again")), longText("p", t(call.cause))),
    call.expires && h("p.dim", null, t("Expires:"), " ", time(call.expires, moment)),
  ];
}

function subject(card) {
  const { kind, run, call, draft, isBusy } = card;
  if (kind === "resume") return failure(run);
  if (call.question) return [call.input && values(call), answerForm(card)];
  if (draft.edit === null) return values(call);
  const oninput = (event) => (draft.edit = event.target.value);
  const rows = Math.min(JSON.stringify(call.input, null, 1).split("\n").length + 1, 20);
  return [
    h("textarea.code", {
      "aria-label": t("Input as JSON"),
      value: draft.edit,
      oninput,
      rows,
      spellcheck: "false",
      readonly: Boolean(isBusy),
    }),
    h("p.dim", null, t("A masked field that you leave as it is keeps its real value.")),
  ];
}

/** What will run comes first. The input is shown as well, since an edit starts from it. */
function values(call) {
  if (!call.arguments) return fields(call.input);
  return [
    h("strong", null, t("The tool gets")),
    fields(call.arguments),
    h("p.dim", null, t("The input, before defaults and validators")),
    fields(call.input),
  ];
}

function earlierWrites(found) {
  const settled = (call) =>
    call.outcome === "ok" ? [t("Settled: it took effect"), "bad"] : [t("Settled: it took no effect"), "good"];
  const item = ({ run, call }) =>
    h(
      ".body",
      null,
      h(
        ".context",
        null,
        h(
          "p.line",
          null,
          h("strong", null, t("Earlier call")),
          chip(call.reason === "settled" ? settled(call) : OUTCOMES[call.outcome]),
        ),
        h("p.about", null, time(run.created, moment), h("a", { href: runHref(run.id) }, t("Open the earlier run"))),
      ),
      h(".subject", null, fields(call.input)),
    );
  const none = h(
    "p.body.dim",
    null,
    t("The earlier call is not among the latest finished ones. Look through the conversation before you decide."),
  );
  return h(".earlier", null, found.length ? found.map(item) : none);
}
