// Times, numbers and money for people. Every time of day is in the browser's zone.
import { locale, t } from "./language.js";

const TIME = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };
const UNITS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
];

function dates(options) {
  const format = new Intl.DateTimeFormat(locale, options);
  return (iso) => format.format(new Date(iso));
}

const numbers = (options) => new Intl.NumberFormat(locale, options).format;
const relative = new Intl.RelativeTimeFormat(locale, { numeric: "auto" });
const dollars = { style: "currency", currency: "USD", currencyDisplay: "narrowSymbol" };
const [cents, fractions] = [
  numbers(dollars),
  numbers({ ...dollars, minimumSignificantDigits: 2, maximumSignificantDigits: 2 }),
];

export const clock = dates(TIME);
export const moment = dates({ ...DAY, ...TIME });
export const fullMoment = dates({ year: "numeric", ...DAY, ...TIME, timeZoneName: "shortOffset" });
export const utcDay = dates({ ...DAY, timeZone: "UTC" });
export const zone = new Intl.DateTimeFormat().resolvedOptions().timeZone;
export const count = numbers({});
export const percent = numbers({ style: "percent", maximumFractionDigits: 1 });
export const money = (amount) =>
  amount === null ? t("Not known") : (amount > 0 && amount < 0.1 ? fractions : cents)(Number(amount));
export const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${(+seconds).toFixed(1)} s`);
export const tokensIn = (usage) => count(Object.values(usage).reduce((sum, tokens) => sum + tokens, 0));
export const callerOf = ({ caller, tenant }) => [caller, tenant].filter(Boolean).join(" · ");

/** A decimal string with every digit, and commas between the thousands. */
export const exactly = (number) => number.replace(/^\d+/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));

/** A cap's window, such as "day" or "7 days", in the browser's language. */
export function span(window) {
  const [, length = "1", unit] = window.match(/^(?:([\d.]+) )?(second|minute|hour|day|week|month|year)s?$/) ?? [];
  return unit ? numbers({ style: "unit", unit, unitDisplay: "long" })(length) : window;
}

/** Such as "5 minutes ago" or "in 2 hours". */
export function fromNow(iso) {
  const seconds = (new Date(iso) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? ["second", Infinity];
  return relative.format(Math.trunc(seconds / size), unit);
}
