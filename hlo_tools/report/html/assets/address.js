// The address of a place in the report: #tab/step/name. Every move goes through one, so that Back undoes it.

const address = (tab, step = "", name = "") => `#${tab}/${step}/${encodeURIComponent(name).replace(/^%3A/, ":")}`;
const go = (...place) => (location.hash = address(...place));
const nameLink = (name, step) => html("a", { href: address("text", step, name) }, name);

/** A name that was pasted with its % is no valid escape, and stands as it is. */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** The parts of an address. People shorten them, so a name may stand in place of the tab or the step. */
function readAddress(hash, tabs, steps) {
  const parts = hash.slice(1).split("/").map(decoded);
  const tab = tabs.includes(parts[0]) ? parts.shift() : "text";
  const number = steps.findIndex((step, i) => parts[0] === `${i}` || parts[0] === step.name);
  if (number >= 0) return { tab, step: `${number}`, name: parts[1] ?? "" };
  if (parts.length < 2 && !/^\d+$/.test(parts[0])) return { tab, step: "", name: parts[0] ?? "" };
  return { tab, step: "", name: parts[1] ?? "", problem: parts[0] && `There is no step “${parts[0]}”.` };
}

/** Say what is wrong with the address, or with no text, take that away. */
const notify = (text) => (fill(byId("notice"), text).hidden = !text);
