// Builds elements. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

/** `spec` is a tag with its classes, as in "p.error". Children that are empty or false are left out. */
export function make(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

export const set = Object.assign;

export function announce(text) {
  byId("announcer").textContent = text;
}
