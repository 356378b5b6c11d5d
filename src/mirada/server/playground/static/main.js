// Starts the page in the way that suits the model.

import { NOUNS } from "./question/attachment.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { connect } from "./key.js";

function greet(headline, advice) {
  byId("headline").textContent = headline;
  byId("advice").textContent = advice;
}

function start(model) {
  byId("model").textContent = model.name;
  if (model.task === "embed") {
    greet("This model writes no text", "It cannot chat or transcribe. It turns texts and images into vectors, at POST /v1/embeddings.");
    return;
  }
  if (model.task === "transcribe") {
    greet("Turn speech into text", "Drop, paste or attach a recording, or a clip with sound.");
  } else if (model.takes.length) {
    const kinds = Object.keys(NOUNS).filter((kind) => model.takes.includes(kind === "pdf" ? "image" : kind));
    const nouns = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(kinds.map((kind) => `${NOUNS[kind]}s`));
    greet("Show it something", `Drop, paste or attach ${nouns}. You see the cost before you send.`);
  } else {
    greet("Ask it something", "This model takes only text.");
  }
  new Conversation(model);
}

greet("Connecting…", "");
connect(greet).then(start, (error) => greet("The playground cannot start", error.message));
