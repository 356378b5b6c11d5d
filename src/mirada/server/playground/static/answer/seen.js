// What the model was given of one file: sizes, frames, pages, reuse and warnings.

import { make } from "../dom.js";
import { count, line, number, size } from "../format.js";
import { total, warningsOf } from "../request.js";
import { blank, frames, thumbnail } from "../thumbnails.js";

const MOST_SHOWN = 32;

/** `entries` are a reply's, or a plan's, which say nothing of reuse. */
export function seen({ attachment, entries }) {
  const [first] = entries;
  if (!first) return null;
  const pages = first.page !== undefined;
  const all = pages ? entries : (first.timestamps ?? []);
  const shown = spread(all);
  const facts = line(
    all.length && count(all.length, pages ? "page" : "frame") + (shown.length < all.length ? `, ${shown.length} shown` : ""),
    !pages && first.size && `${size(first.source_size ?? first.size)} → ${size(first.size)}`,
    first.duration && `${first.duration.toFixed(1)} s of sound`,
    count(total(entries, "tokens"), "token"),
    first.units_encoded !== undefined && reuse(total(entries, "units"), total(entries, "units_encoded")),
  );
  const about = make("div", make("span.name", attachment.name), make("span.note", facts));
  about.append(...warningsOf(entries).map((warning) => make("span.warning", warning)));
  if (!all.length) return make("li.seen", thumbnail(attachment), about);
  const pictures = pages ? shown.map(({ page }) => blank(`p. ${page}`)) : frames(attachment, shown);
  const captions = shown.map((item) => (pages ? size(item.size) : `${+item.toFixed(2)} s`));
  const figures = pictures.map((picture, index) => make("figure", picture, make("figcaption", captions[index])));
  return make("li.seen", about, make("div.strip", ...figures));
}

function spread(items) {
  if (items.length <= MOST_SHOWN) return items;
  return Array.from({ length: MOST_SHOWN }, (_, at) => items[Math.round((at * (items.length - 1)) / (MOST_SHOWN - 1))]);
}

function reuse(units, encoded) {
  if (encoded === units) return "encoded anew";
  return encoded ? `${number(units - encoded)} of ${number(units)} pieces reused` : "reused";
}
