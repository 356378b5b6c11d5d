// A button that copies text.

import { announce, byId, make, set } from "../dom.js";

const SHOWN_MS = 1500;

export function copyButton(label, text) {
  const button = make("button.quiet", label);
  async function onclick() {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // Over plain HTTP from another machine, there is no clipboard.
      byId("by-hand").showModal();
      set(byId("snippet"), { value: text() }).select();
      return;
    }
    announce("Copied.");
    button.classList.add("done");
    setTimeout(() => button.classList.remove("done"), SHOWN_MS);
  }
  return set(button, { onclick });
}
