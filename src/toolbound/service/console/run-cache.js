// Whole runs and their conversations, fetched again only when their lines in a list have changed.
import { Problem, conversationPath, nullIfMissing, runPath } from "./api.js";
import { t } from "./language.js";

const MOST_KEPT = 500;
const MOST_TURNS_SINCE = 50;
// `updated` counts whole seconds, so a copy is trusted only if it was made after that second was over.
const GRAIN_MS = 1100;

const unreachable = (id) =>
  new Problem(t("The id of run {id} does not fit in a URL. Use `toolbound runs` for it.", { id }));

export class RunCache {
  #api;
  #kept = new Map();

  constructor(api) {
    this.#api = api;
  }

  /** `listed` is the run's line in a list, or only its `id`. The result is null if the run has been erased. */
  async get(listed, signal) {
    const { id, status } = listed;
    // The library allows these ids, and a browser takes them out of a path however they are escaped.
    if (id === "." || id === "..") throw unreachable(id);
    const run = await this.#keep(`run ${id}`, [listed], () =>
      this.#api.get(runPath(id), {}, signal).catch(nullIfMissing),
    );
    // A proxy may decode the slash. That 404 must not be taken for an erased run, since the run has just been listed.
    if (!run && status && id.includes("/")) throw unreachable(id);
    return run;
  }

  /** The run's turn, so many turns `before` it, and the latest after it. `hasGap` says that those are not all. */
  async turnsFrom({ id, conversation, status, updated }, before, signal) {
    const { runs: lines } = await this.#api.get("runs", { conversation }, signal);
    const read = (params) => this.#api.get(conversationPath(conversation), params, signal);
    return this.#keep(`turns ${id}`, [...lines, { status, updated }], async () => {
      const near = await read({ around: id, limit: 2 * before + 1 });
      if (!near.later) return { turns: near.runs };
      const { runs: latest } = await read({ limit: MOST_TURNS_SINCE });
      const next = near.runs.findIndex((turn) => turn.id === id) + 1;
      const from = latest.findIndex((turn) => turn.id === near.runs[next].id);
      return { turns: [...near.runs.slice(0, next), ...latest.slice(Math.max(from, 0))], hasGap: from < 0 };
    });
  }

  async #keep(key, lines, fetch) {
    const version = JSON.stringify(lines);
    const old = this.#kept.get(key)?.version === version ? this.#kept.get(key) : null;
    if (old?.isTrusted) return old.value;
    const since = old?.since ?? performance.now();
    const areAtRest = lines.every(({ status, updated }) => updated && status !== "running");
    const isTrusted = areAtRest && performance.now() - since > GRAIN_MS;
    const value = await fetch();
    this.#kept.delete(key);
    this.#kept.set(key, { version, since, isTrusted, value });
    if (this.#kept.size > MOST_KEPT) this.#kept.delete(this.#kept.keys().next().value);
    return value;
  }

  forget(id) {
    this.#kept.delete(`run ${id}`);
  }
}
