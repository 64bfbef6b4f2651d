// A tool's question, and a form for the flat fields of its schema. Any other field is typed as JSON.
import { h } from "./dom.js";
import { parse, readable } from "./json.js";
import { t } from "./language.js";
import { longText } from "./parts.js";
import { redraw } from "./screen.js";

/** The address is text and no link, so that nobody opens it without having read it. */
export function questionView({ name, question }) {
  return h(
    ".question",
    null,
    h("strong", null, t("{name} asks:", { name })),
    longText("p", question.message),
    question.url && [
      h("p.dim", null, t("It asks you to visit this address. Check whose it is before you copy it.")),
      h("code.address", null, readable(question.url).slice(1, -1)),
    ],
  );
}

const asText = (value) => (typeof value === "string" ? value : readable(value));

/** Pairs of a value and its label, or null if the schema does not list its values. */
function choicesOf(schema) {
  if (schema.type === "boolean") {
    return [
      [true, t("Yes")],
      [false, t("No")],
    ];
  }
  if (Array.isArray(schema.enum)) return schema.enum.map((value, n) => [value, asText(schema.enumNames?.[n] ?? value)]);
  const options = schema.oneOf ?? schema.anyOf;
  const areValues = Array.isArray(options) && options.every((option) => option?.const !== undefined);
  return areValues ? options.map((option) => [option.const, asText(option.title ?? option.const)]) : null;
}

/** `Optional[int]` in Pydantic is a choice of a number and null. An empty field serves for the null. */
function withoutNull(schema) {
  const others = Array.isArray(schema.anyOf) ? schema.anyOf.filter((option) => option?.type !== "null") : [];
  return others.length === 1 ? { ...schema, anyOf: null, ...others[0] } : schema;
}

function fieldsOf(question) {
  const { properties, required } = question.schema ?? {};
  return Object.entries(properties ?? {}).map(([name, given]) => {
    const schema = withoutNull(Object(given));
    const isList = schema.type === "array";
    const choices = choicesOf(isList ? Object(schema.items) : schema);
    return { name, schema, choices, isList, label: asText(schema.title ?? name), isRequired: required?.includes(name) };
  });
}

/** What a field holds: its text, or the places of its chosen values. It starts with the schema's default. */
function entryOf({ name, schema, choices, isList }, draft) {
  if (draft.fields.has(name)) return draft.fields.get(name);
  if (!choices) return schema.default == null ? "" : asText(schema.default);
  const defaults = (isList && Array.isArray(schema.default) ? schema.default : [schema.default ?? null]).map(readable);
  return [...choices.keys()].filter((n) => defaults.includes(readable(choices[n][0])));
}

export function answerForm(card) {
  const controls = fieldsOf(card.call.question).map((field) => control(field, card.draft));
  // What this operator had typed must not pass for the answer that someone else gave.
  const state = { disabled: Boolean(card.verdict || card.isBusy), class: card.verdict && !card.taken && "unsent" };
  return controls.length > 0 && h("fieldset.answer", state, controls);
}

function control(field, draft) {
  const { name, schema, choices, isList, label, isRequired } = field;
  const entry = entryOf(field, draft);
  const set = (value) => {
    draft.fields.set(name, value);
    redraw();
  };
  const title = h("span", null, label, !isRequired && h("span.dim", null, " ", t("(optional)")));
  const hint = schema.description && h("span.dim", null, asText(schema.description));
  if (!choices) {
    const isPlain = ["string", "number", "integer"].includes(schema.type);
    const oninput = (event) => set(event.target.value);
    const input = h("input", { value: entry, oninput, autocomplete: "off", placeholder: !isPlain && "JSON" });
    return h("label", null, title, input, hint);
  }
  if (isList) {
    const toggle = (n) => (event) => set(event.target.checked ? [...entry, n] : entry.filter((each) => each !== n));
    const box = ([, text], n) =>
      h("label.choice", null, h("input", { type: "checkbox", checked: entry.includes(n), onchange: toggle(n) }), text);
    return h(".choices", { role: "group", "aria-label": label }, title, choices.map(box), hint);
  }
  const onchange = ({ target }) => set(target.value ? [Number(target.value)] : []);
  const options = choices.map(([, text], n) => h("option", { value: String(n) }, text));
  return h("label", null, title, h("select", { value: entry.join(), onchange }, h("option"), options), hint);
}

/** The service checks the answer, so text that is not JSON is sent as it is, to be refused in the service's words. */
function valueOf({ schema, choices, isList }, entry) {
  if (choices) return isList ? entry.map((n) => choices[n][0]) : choices[entry[0]][0];
  try {
    return schema.type === "string" ? entry : parse(entry);
  } catch {
    return entry;
  }
}

export function answerIn({ call, draft }) {
  const entries = fieldsOf(call.question).map((field) => [field, entryOf(field, draft)]);
  const given = entries.filter(([field, entry]) => entry.length || (field.isList && field.choices && field.isRequired));
  return Object.fromEntries(given.map(([field, entry]) => [field.name, valueOf(field, entry)]));
}
