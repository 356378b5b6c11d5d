// A bar of where a reply's time went.

import { make, set } from "../dom.js";
import { seconds } from "../format.js";

/** These add up to the whole. */
const STAGES = [
  ["preprocessor_total_time", "Preparing"],
  ["queue_time", "Waiting"],
  ["encoder_forward_time", "Encoding"],
  ["prefill_time", "Prefill"],
  ["decode_time", "Writing"],
];

export function timeBar(timings) {
  const whole = STAGES.reduce((sum, [field]) => sum + timings[field], 0);
  const [bar, legend] = [set(make("div.bar"), { ariaHidden: true }), make("ul.legend")];
  for (const [field, name] of STAGES.filter(([field]) => timings[field] > 0)) {
    const part = make(`span.${field}`);
    part.style.flexGrow = timings[field] / whole;
    bar.append(part);
    legend.append(make(`li.${field}`, `${name} ${seconds(timings[field])}`));
  }
  legend.append(make("li.whole", `${seconds(whole)} in all`));
  return make("div.time", bar, set(legend, { ariaLabel: "Where the time went" }));
}
