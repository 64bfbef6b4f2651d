// A run's steps, each with a bar for its share of the working time. A row opens to show all that is known of it.
import { h } from "./dom.js";
import { clock, count, duration, money, tokensIn } from "./format.js";
import { t } from "./language.js";
import { chip, facts, fields, longText, time } from "./parts.js";
import { questionView } from "./question.js";
import { capsView, sourcesView } from "./reasons.js";
import { stored } from "./stored.js";
import { DOUBTS, OUTCOMES, SKIPS, WAS_UNKNOWN, answeredBy, decidedBy, endingOf, settledBy } from "./words.js";

const MOST_REMEMBERED = 200;
const REASONS = { ...DOUBTS, earlier_unknown: WAS_UNKNOWN };
const text = (value) => value && longText("pre", value);
const attempts = (step) => [t("Attempts"), step.attempts > 1 && count(step.attempts)];
const tokens = ({ usage }) => [t("Tokens"), tokensIn(usage)];
const cost = (step) => [t("Cost"), money(step.cost)];
const tool = (step) => h("code", null, step.name);
const values = (step) => [
  [t("Input"), fields(step.input)],
  [t("The tool gets"), step.arguments && fields(step.arguments)],
];
const why = (step) => [
  [t("Why it waits"), step.reasons?.map((reason) => h("p", null, REASONS[reason] ?? reason))],
  [t("Caps"), capsView(step)],
  [t("Where the values came from"), sourcesView(step)],
];

function outcomeOf(step) {
  if (step.reason === "started") return [t("Running"), "busy"];
  if (step.settled_later) return [t("Unknown at first, settled later"), "plain"];
  if (step.reason === "settled") return settledBy(step);
  return OUTCOMES[step.outcome];
}

// For each kind of step: its title, its chip, and the labelled details of the open row.
const KINDS = {
  round: (step) => [
    t("Round {round}", step),
    step.sent_back ? [t("Sent back"), "bad"] : [t("Model"), "busy"],
    [
      [t("Says"), text(step.text)],
      [t("Not shown to the user"), text(step.draft)],
      [t("Failed checks"), step.sent_back?.join(", ")],
      [t("Reason"), text(step.objection)],
      [t("Model"), step.model],
      [t("Stop reason"), step.stop_reason],
      [t("Server tools"), step.server_calls.join(", ")],
      tokens(step),
      cost(step),
      attempts(step),
      [t("Request id"), step.request_id],
    ],
  ],
  call: (step) => [
    [tool(step), step.cut && [" ", chip([t("Result cut"), "wary"])]],
    outcomeOf(step),
    [
      [t("Model asked"), step.asked && fields(step.asked)],
      ...values(step),
      [t("Result"), text(step.result)],
      [t("Result cut"), step.cut && t("The model got only this part. The whole is kept, and the model can read it.")],
      [t("Reason"), (step.outcome === "not_run" && SKIPS[step.reason]) || step.reason],
      [t("By"), step.by],
      attempts(step),
      [t("Call id"), step.id],
    ],
  ],
  held: (step) => [
    tool(step),
    step.reasons?.includes("over_cap") ? [t("Held: over the cap"), "bad"] : [t("Held"), "wary"],
    [...why(step), [t("Why it waits again"), step.cause && text(t(step.cause))], ...values(step)],
  ],
  question: (step) => [
    tool(step),
    [t("Asked a question"), "wary"],
    [[t("Question"), step.question && questionView(step)], ...values(step)],
  ],
  answer: (step) => [
    tool(step),
    answeredBy(step),
    [
      [t("By"), step.by],
      [t("Answer"), text(step.result)],
    ],
  ],
  decision: (step) => [
    tool(step),
    decidedBy(step),
    [
      ...why(step),
      [t("By"), step.by],
      [
        t("Remembered"),
        step.remember && t("Untrusted content no longer holds this tool's calls in this conversation."),
      ],
      [t("Reason"), text(step.text)],
      [t("Edited to"), step.input && fields(step.input)],
    ],
  ],
  settled: (step) => [
    tool(step),
    settledBy(step),
    [
      [t("By"), step.by],
      [t("Result"), text(step.result)],
    ],
  ],
  // Its text begins with the reason's code. That a run was answered says nothing of its writes, so it is not green.
  ended: (step) => [
    t("Run"),
    step.status === "stopped" ? endingOf({ ...step, reason: step.text.split(".")[0] }) : [endingOf(step)[0], "plain"],
    [[t("Details"), text(step.text)]],
  ],
  joined: (step) => [t("User"), [t("Added a message"), "plain"], [[t("Says"), text(step.text)]]],
  context: (step) => [t("Run"), [t("Context"), "plain"], [[t("Details"), text(step.context)]]],
  prompt: (step) => [
    t("Run"),
    [t("Started"), "plain"],
    [
      [t("Model"), step.model],
      [t("Input"), text(step.text)],
    ],
  ],
  fallback: (step) => [
    t("Run"),
    [t("Changed model"), "wary"],
    [
      [t("Model"), step.model],
      [t("Reason"), text(step.text)],
    ],
  ],
  resumed: (step) => [t("Run"), [t("Resumed"), "plain"], [[t("Details"), step.text]]],
  compacted: (step) => [
    t("History"),
    [t("Shortened"), "wary"],
    [
      [t("Tokens"), `${count(step.before)} → ${count(step.after)}`],
      [t("Details"), t(step.text)],
      [t("Summary"), text(step.summary)],
      cost(step),
    ],
  ],
  postponed: (step) => [
    t("History"),
    [t("Summary put off"), "wary"],
    [[t("Details"), t(step.text)], tokens(step), cost(step)],
  ],
  inside(step) {
    const [title, ...rest] = describe(step.step);
    return [[tool(step), " › ", title], ...rest];
  },
};

function describe(step) {
  return (
    KINDS[step.kind]?.(step) ?? [t("Run"), [t("Note"), "plain"], [[t("Details"), text(t(step.text ?? step.kind))]]]
  );
}

export function timeline(run, steps) {
  const total = steps.reduce((most, step) => Math.max(most, step.start + step.seconds), 0.001);
  // A write that has only started has no `seq` yet.
  const rows = steps.map((step, n) => row(step, `${run.id} ${step.seq ?? `started ${n}`}`, total));
  return steps.length > 0 && h(".timeline", null, h("h4", null, t("Timeline")), rows);
}

function row(step, key, total) {
  const [title, state, details] = describe(step);
  const bar = { left: `${(step.start / total) * 100}%`, width: `${(step.seconds / total) * 100}%` };
  return h(
    "details.step",
    { key, open: openRows().includes(key), ontoggle: (event) => remember(key, event.target.open) },
    h(
      "summary",
      null,
      time(step.at, clock),
      h("span.title", null, h("span", null, title), chip(state)),
      h("span.track", null, h("i", { class: state[1], style: bar })),
      h("span.took", null, step.seconds > 0 && duration(step.seconds)),
    ),
    facts(details, "details"),
  );
}

const openRows = () => stored.get("open") ?? [];

function remember(key, isOpen) {
  const others = openRows().filter((each) => each !== key);
  stored.set("open", isOpen ? [...others, key].slice(-MOST_REMEMBERED) : others);
}
