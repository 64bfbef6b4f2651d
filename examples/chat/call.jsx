import { getToolName } from "ai";
import { useEffect, useRef } from "react";
import { Failure } from "./failure.jsx";
import { useWords } from "./words.js";

/** A card for one call of a tool: what it does, and how far it has come. */
export function Call({ part, turn }) {
  const words = useWords();
  const name = getToolName(part);
  const stage = turn.answering === part.toolCallId ? "sending" : stageOf(part, turn.reply.metadata);
  const stageLine = useLateResult(stage, turn);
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
      <p className="stage" ref={stageLine}>{words.call[stage === "asking" && cause ? "askingAgain" : stage]}</p>
      {stage === "asking" && (
        <>
          <fieldset disabled={turn.answering !== null}>
            <button className="primary" onClick={() => turn.decide(part, true)}>{words.confirm}</button>
            <button onClick={() => turn.decide(part, false)}>{words.decline}</button>
          </fieldset>
          {turn.failure?.callId === part.toolCallId && <Failure {...turn.failure} />}
        </>
      )}
    </section>
  );
}

/** The staff may take hours, and the chat has moved on by then. Tells the turn if their result is out of view. */
function useLateResult(stage, turn) {
  const line = useRef();
  const isAwaited = useRef(false);
  useEffect(() => {
    const isWithStaff = stage === "staff" || stage === "unknown";
    isAwaited.current ||= isWithStaff;
    if (!isAwaited.current || isWithStaff || stage === "working") return;
    const observer = new IntersectionObserver((changes) => {
      if (changes.some((change) => change.isIntersecting)) isAwaited.current = false;
      turn.setUnseen(isAwaited.current ? line.current : null);
    });
    observer.observe(line.current);
    return () => observer.disconnect();
  }, [stage, turn]);
  return line;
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
      // Until the reply rests, this is only the click. Another tab may have answered first.
      if (status === "running") return part.approval.approved ? "working" : "received";
      return part.approval.approved ? "confirmed" : "declined";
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
