// One line as it is drawn: in colours, with links and marks, and short enough for what matters to be in sight.
// A range is a pair of a start and an end in the line's text.

const CLUTTER = new RegExp(String.raw`${STRING}|(, (?:metadata|backend_config|frontend_attributes)=)`, "g");
const LONGEST_SHAPE = 48;
const LONGEST_LINE = 20000; // of a line as it is drawn; a search and a comparison still read all of it
const CONTEXT = 14; // characters on each side of a range that must show
const SHORTEST_GAP = 3; // an ellipsis for fewer characters would save nothing
const [SHOWN, OMITTED, NEEDED, MARKED] = [0, 1, 2, 3];

/** Where the part that only tools read begins. */
function clutterStart({ text, opcode }) {
  if (opcode) for (const match of text.matchAll(CLUTTER)) if (match[1]) return match.index;
  return text.length;
}

/**
 * What becomes of each character. Unless the line is `full`, long shapes and clutter are left out, and so is as much
 * before the `needed` ranges as brings them within `columns`.
 */
function characterStates(line, { full, needed, columns }) {
  const last = needed.at(-1)?.[1] ?? 0;
  const clutter = full ? line.text.length : clutterStart(line);
  const states = new Uint8Array(last > clutter + ", ".length ? line.text.length : clutter);
  const nameEnd = line.text.indexOf(" ", line.indent?.length) + 1;
  states.fill(OMITTED, Math.min(clutter, LONGEST_LINE));
  if (line.opcode && !full) states.fill(OMITTED, nameEnd + 1 + LONGEST_SHAPE, nameEnd + 2 + line.shape.length);
  if (line.opcode) states.fill(NEEDED, line.head.length - line.opcode.length - 2, line.head.length);
  for (const [start, end] of needed) states.fill(NEEDED, Math.max(0, start - CONTEXT), end + CONTEXT);
  if (full || !last) return states;
  let excess = states.subarray(0, last).filter((state) => state !== OMITTED).length + needed.length - columns;
  if (excess > 0) excess += CONTEXT;
  for (let at = last - 1; excess > 0 && at >= Math.min(nameEnd, columns / 3); at--) {
    if (states[at] === SHOWN) (states[at] = OMITTED), excess--;
  }
  return states;
}

/** The ranges in which an array has one value, with that value. */
function* stretches(values, start = 0, end = values.length) {
  for (let at = start + 1; at <= end; at++) {
    if (at < end && values[at] === values[start]) continue;
    yield [start, at, values[start]];
    start = at;
  }
}

/** The parts of a line in order, each as its end, its class, and the line that it names if it is a link. */
function* lineParts(listing, line) {
  if (line.opcode) {
    const nameEnd = line.indent.length + 1 + line.name.length;
    const [start, rest] = [line.head.length, line.text.slice(line.head.length)];
    yield* [[line.indent.length, "keyword"], [nameEnd, "defined"], [nameEnd + 3]];
    yield* [[nameEnd + 4 + line.shape.length, "shape"], [start - 1, "opcode"]];
    for (const match of rest.matchAll(REFERENCE)) {
      yield [start + match.index];
      yield [start + match.index + match[0].length, "string", match[1] && listing.resolve(rest, match)];
    }
  }
  yield [line.text.length, line.opcode ? null : line.body ? "heading" : "plain"];
}

/** `linkTo` gives the address of a line. `marks` are ranges to highlight, and `needed` those that must be in sight. */
function coloured(listing, line, { linkTo, full = false, marks = [], needed = marks, columns = Infinity }) {
  const states = characterStates(line, { full, needed, columns });
  for (const [start, end, state] of stretches(states)) {
    if (state === OMITTED && end - start < SHORTEST_GAP) states.fill(SHOWN, start, end);
  }
  for (const [start, end] of marks) {
    for (let at = start; at < end; at++) if (states[at] !== OMITTED) states[at] = MARKED;
  }
  const piece = ([start, end, state]) => {
    if (state === OMITTED) return states[start - 1] !== OMITTED && "…";
    return state === MARKED ? html("mark", {}, line.text.slice(start, end)) : line.text.slice(start, end);
  };
  const parts = [];
  let done = 0;
  for (const [end, kind, target] of lineParts(listing, line)) {
    const pieces = Array.from(stretches(states, done, Math.min(end, states.length)), piece).filter(Boolean);
    if (pieces.length && target) parts.push(html("a", { href: linkTo(target) }, pieces));
    else if (pieces.length) parts.push(kind ? html("span", { class: kind }, pieces) : pieces);
    if ((done = end) >= states.length) break;
  }
  return html("span", { class: "line" }, parts);
}
