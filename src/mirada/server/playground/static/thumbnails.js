// Small pictures of files, where the browser can decode them, and else a word in their place.

import { NOUNS } from "./question/attachment.js";
import { make, set } from "./dom.js";

const FRAME_HEIGHT = 192;
const NUDGE = 0.002; // a frame's time, once rounded, may fall just inside the frame before

export const blank = (word) => make("span.thumbnail.blank", word);

export function thumbnail(attachment) {
  const word = blank(NOUNS[attachment.kind]);
  if (attachment.kind === "video") return frames(attachment, [0], () => word)[0];
  if (attachment.kind !== "image") return word;
  const image = set(make("img.thumbnail"), { src: attachment.url, alt: "" });
  image.onerror = () => image.replaceWith(word);
  return image;
}

/** Canvases, which fill in one by one. */
export function frames(attachment, times, instead = () => blank("frame")) {
  const canvases = times.map(() => make("canvas.thumbnail"));
  const waiting = [...canvases];
  const video = set(make("video"), { muted: true, src: attachment.url });
  const finish = () => {
    for (const canvas of waiting.splice(0)) canvas.replaceWith(instead());
    video.removeAttribute("src");
    video.load(); // frees the decoder
  };
  const seek = () => {
    if (waiting.length && video.videoWidth) video.currentTime = times[times.length - waiting.length] + NUDGE;
    else finish();
  };
  const draw = () => {
    const width = Math.ceil(FRAME_HEIGHT * Math.min(video.videoWidth / video.videoHeight, 4));
    const canvas = set(waiting.shift(), { width, height: FRAME_HEIGHT });
    canvas.getContext("2d").drawImage(video, 0, 0, width, FRAME_HEIGHT);
    seek();
  };
  set(video, { onloadedmetadata: seek, onseeked: draw, onerror: finish });
  return canvases;
}
