// Days of the operator's own calendar, written as 2026-12-31. One in which the clocks change is not 24 hours long.
const DAY_MS = 86_400_000;
const written = (ms) => new Date(ms).toISOString().slice(0, 10);

/** For a date field. While a year is being typed, the field holds dates such as 0002-12-31. */
export const DATE_FIELD = { type: "date", min: "2000-01-01", max: "2999-12-31" };
export const isDay = (text) => /^2\d{3}-\d\d-\d\d$/.test(text) && written(Date.parse(text) || 0) === text;
export const today = () => written(Date.now() - new Date().getTimezoneOffset() * 60_000);
export const addDays = (day, days) => written(Date.parse(day) + days * DAY_MS);

/** The service's filters for these days and those between them. Either may be missing. */
export function spanning(first, last) {
  const start = (day) => new Date(`${day}T00:00`).toISOString();
  return { since: isDay(first) && start(first), until: isDay(last) && start(addDays(last, 1)) };
}

/** Such as +08:00. */
export function offsetOn(day) {
  const minutes = -new Date(`${day}T12:00`).getTimezoneOffset();
  return (minutes < 0 ? "-" : "+") + new Date(Math.abs(minutes) * 60_000).toISOString().slice(11, 16);
}
