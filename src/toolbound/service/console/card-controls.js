// What an operator can do with each kind of card. There is no form, so Enter in a field decides nothing.
import { canCancel, confirmCancel } from "./cancelling.js";
import { h } from "./dom.js";
import { parse, readable } from "./json.js";
import { t } from "./language.js";
import { button } from "./parts.js";
import { answerIn } from "./question.js";
import { isRoutine } from "./reasons.js";
import { redraw } from "./screen.js";

const CONTROLS = { approve, respond, settle, resume };

export function controls(card, cards, session) {
  if (isAllowed(card)) return CONTROLS[card.kind](card, cards.act.bind(cards, card), session);
  return h("p.dim.not-yours", null, t("Your token does not allow you to decide on this."));
}

/** A waiting call says for itself whether this caller may act on it. */
const isAllowed = ({ kind, run, call }) =>
  call?.may ?? (run.may.includes(kind) || (kind === "resume" && canCancel(run)));

function field(tag, { draft }, label, more) {
  const oninput = (event) => (draft.text = event.target.value);
  return h(tag, { value: draft.text, oninput, placeholder: label, "aria-label": label, autocomplete: "off", ...more });
}

function setProblem(card, message) {
  Object.assign(card, { problem: message && { message }, isUnsure: false });
  redraw();
}

function approve(card, act) {
  const { call, draft } = card;
  const decide = (body) => act("approvals", { hold: call.hold, ...body });
  const setEdit = (text) => {
    // The card must go on showing the input that is being sent.
    if (card.isBusy) return;
    draft.edit = text;
    setProblem(card, null);
    const element = document.getElementById(card.id);
    (element.querySelector("textarea") ?? element).focus({ preventScroll: true });
  };
  const isPlain = call.reasons?.every(isRoutine);
  const grant = (body) => decide({ approve: true, ...body, ...(draft.remember && { remember: true }) });
  const approveEdit = () => {
    const input = asObject(draft.edit);
    if (input) grant({ input });
    else setProblem(card, t("The input must be a JSON object. Check its quotes and commas."));
  };
  // With its key this row is new, and so paused: the second half of a double click on Edit misses it.
  if (draft.edit !== null) {
    return [
      rememberBox(card),
      h(
        ".buttons",
        { key: "edit" },
        button(t("Discard edit"), () => setEdit(null)),
        button(t("Approve as edited"), approveEdit, "primary"),
      ),
    ];
  }
  return [
    rememberBox(card),
    field("input", card, t("Reason for a denial (the model is told)"), { maxlength: 2000 }),
    h(
      ".buttons",
      null,
      button(t("Deny"), () => decide({ approve: false, reason: draft.text.trim() || null }), "danger"),
      !call.isStranded && [
        button(t("Edit"), () => setEdit(readable(call.input))),
        button(isPlain ? t("Approve") : t("Approve anyway"), () => grant({}), isPlain && "primary"),
      ],
    ),
  ];
}

function rememberBox({ call, draft }) {
  const onchange = (event) => (draft.remember = event.target.checked);
  return (
    !call.isStranded &&
    call.reasons.includes("untrusted_content") &&
    h(
      ".remember",
      null,
      h(
        "label",
        null,
        h("input", { type: "checkbox", checked: draft.remember, onchange }),
        t("If I approve, stop asking about untrusted content for this tool in this conversation"),
      ),
    )
  );
}

function asObject(text) {
  try {
    return text.trim().startsWith("{") ? parse(text) : null;
  } catch {
    return null;
  }
}

function answer(card, act) {
  const say = (body) => act("results", { hold: card.call.hold, ...body });
  const decline = () => say({ result: null, is_error: true });
  const send = () => say({ result: answerIn(card) });
  const { schema, url } = card.call.question;
  const label = schema ? t("Send answer") : url ? t("I have done it") : t("Agree");
  return h(".buttons", null, button(t("Decline"), decline, "danger"), button(label, send, "primary"));
}

function respond(card, act) {
  if (card.call.question) return answer(card, act);
  const send = (isError) => () => {
    if (card.draft.text.trim()) act("results", { result: card.draft.text, is_error: isError });
    else setProblem(card, t("Write the result first."));
  };
  return [
    field("textarea", card, t("The result, or why there is none"), { rows: 1 }),
    h(
      ".buttons",
      null,
      button(t("Report failure"), send(true), "danger"),
      button(t("Send result"), send(false), "primary"),
    ),
  ];
}

function settle(card, act) {
  const say = (happened) => () => act("settlements", { happened, result: card.draft.text.trim() || null });
  // Neither is the likelier answer, so neither button stands out.
  return [
    field("input", card, t("What you found (the model is told)")),
    h(".buttons", null, button(t("It took no effect"), say(false)), button(t("It took effect"), say(true))),
  ];
}

function resume({ run }, act, session) {
  const cancel = async () => (await confirmCancel(session, run)) && act("cancel", {});
  return h(
    ".buttons",
    null,
    canCancel(run) && button(t("Cancel run"), cancel, "danger"),
    run.may.includes("resume") && button(t("Resume"), () => act("resume", {}), "primary"),
  );
}
