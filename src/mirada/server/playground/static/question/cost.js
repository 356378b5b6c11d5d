// Shows what the message being written would cost.

import { json } from "../api.js";
import { byId } from "../dom.js";
import { count, number } from "../format.js";
import { inPlainWords, total, wire } from "../request.js";

const PAUSE_MS = 250;
const BYTES_PER_MS = 20_000; // each plan sends the files again, so large ones wait for a longer pause

export class Cost {
  #pending = new AbortController();
  /** The plan of the last request given to `update`, once it is known. */
  plan = null;

  clear() {
    this.#pending.abort();
    this.plan = null;
    this.#show("");
  }

  update(request, onPlan) {
    this.#pending.abort();
    this.plan = null;
    const { signal } = (this.#pending = new AbortController());
    byId("cost").classList.add("stale");
    const bytes = total(request.files.map(({ file }) => file), "size");
    setTimeout(() => signal.aborted || this.#ask(request, signal, onPlan), PAUSE_MS + bytes / BYTES_PER_MS);
  }

  async #ask(request, signal, onPlan) {
    try {
      const plan = (this.plan = await json("v1/plan", wire(request), signal));
      const cost = `${number(plan.prompt_tokens)} of ${count(plan.max_model_len, "token")}`;
      this.#show(plan.fits ? cost : `${cost}: too long. Limit the media's tokens in Options.`, !plan.fits);
      onPlan(plan);
    } catch (error) {
      if (!signal.aborted) this.#show(inPlainWords(error, request), true);
    }
  }

  #show(text, bad = false) {
    Object.assign(byId("cost"), { textContent: text, className: bad ? "bad" : "" });
  }
}
