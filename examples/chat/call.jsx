import { getToolName } from "ai";
import { Failure } from "./failure.jsx";
import { useWords } from "./words.js";

/** A card for one call of a tool: what it does, and how far it has come. */
export function Call({ part, turn }) {
  const words = useWords();
  const name = getToolName(part);
  const stage = stageOf(part, turn.reply.metadata);
  // Defaults and validators may change the input, and the customer must see what will really run.
  const { arguments: input = part.input, cause } = (part.state.startsWith("approval") && part.approval.descriptor) || {};
  return (
    <section className={`call ${stage}`}>
      <h2>{words.tools[name] ?? name}</h2>
      <dl>
        {Object.entries(input ?? {}).map(([field, value]) => (
          <div key={field}>
            <dt>{Object.hasOwn(words.fields, field) ? words.fields[field] : spelledOut(field)}</dt>
            <dd>{field === "amount" && typeof value === "number" ? money(value, words.locale) : spelledOut(value)}</dd>
          </div>
        ))}
      </dl>
      <p className="stage">{words.call[stage === "asking" && cause ? "askingAgain" : stage]}</p>
      {stage === "asking" && (
        <>
          <fieldset disabled={turn.isRunning || turn.status === "submitted"}>
            <button className="primary" onClick={() => turn.decide(part, true)}>{words.confirm}</button>
            <button onClick={() => turn.decide(part, false)}>{words.decline}</button>
          </fieldset>
          {turn.failure?.callId === part.toolCallId && <Failure {...turn.failure} />}
        </>
      )}
    </section>
  );
}

/** One of the keys of `words.call`. `pending` is the service's own list of what waits, and for whom. */
function stageOf(part, { status, pending }) {
  const waiting = pending.find((call) => call.toolCallId === part.toolCallId);
  switch (part.state) {
    case "output-available":
      return "done";
    case "output-denied":
      return "declined";
    case "output-error":
      // The text starts with the call's outcome.
      return part.errorText.match(/^(unknown|failed)\b/)?.[0] ?? "skipped";
    case "approval-requested":
      return "asking";
    case "approval-responded":
      if (waiting) return "sending";
      if (!part.approval.approved) return "declined";
      return status === "waiting" ? "confirmed" : "working";
    default:
      return waiting && !waiting.may ? "staff" : "working";
  }
}

const money = (amount, locale) =>
  amount.toLocaleString(locale, { style: "currency", currency: "CNY", currencyDisplay: "narrowSymbol", maximumFractionDigits: 20 });

// The model writes the input, and characters that are invisible or reorder text could disguise what is confirmed.
const UNSEEN = /(?! )[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}]/gu;

function spelledOut(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return <bdo dir="ltr">{text.replace(UNSEEN, (each) => `\\u{${each.codePointAt(0).toString(16)}}`)}</bdo>;
}
