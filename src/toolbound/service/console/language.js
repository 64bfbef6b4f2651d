// English or Chinese, whichever comes first among the browser's languages. A text is looked up by its English.
import chinese from "./chinese.js";

export const locale = navigator.languages.find((tag) => /^(en|zh)\b/i.test(tag)) ?? "en";
export const isChinese = /^zh/i.test(locale);

/** A text that has no translation, such as a new one from the service, stays in English. */
export function t(english, values = {}) {
  const text = isChinese && Object.hasOwn(chinese, english) ? chinese[english] : english;
  return text.replace(/\{(\w+)\}/g, (whole, name) => (Object.hasOwn(values, name) ? String(values[name]) : whole));
}
