// Finds out what the model is, asking for the API key until the server takes it.

import { json, useKey } from "./api.js";
import { byId } from "./dom.js";

const SPELLING = /^[!-~]+$/; // the server's rule; fetch would throw on some other characters

export async function connect(greet) {
  for (let tries = 0; ; tries++) {
    try {
      const model = await json("playground/model");
      byId("unlock").hidden = true;
      return model;
    } catch (error) {
      if (error.status !== 401) throw error;
    }
    greet("This server needs a key", "It is sent to this server alone, and forgotten when you leave the page.");
    byId("key-error").textContent = tries ? "The server did not accept that key." : "";
    const key = await typed();
    useKey(SPELLING.test(key) ? key : "");
  }
}

function typed() {
  byId("unlock").hidden = false;
  byId("key").focus();
  byId("key").select();
  return new Promise((resolve) => {
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      byId("key-error").textContent = "";
      resolve(byId("key").value.trim());
    };
  });
}
