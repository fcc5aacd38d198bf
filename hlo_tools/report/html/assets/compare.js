// How two listings differ: which lines correspond, and which of their characters have changed.

const WORD = /\{[\d,]*\}|%?[\w.-]+|./gs; // a layout or a list of dimensions is one word
const MOST_EDITS = 400; // words in one line; beyond it, all from the first change to the last counts as changed

/** A map from each line of either listing to the same line of the other, however it has been edited. */
function matchLines(before, after) {
  const twins = new Map();
  const join = (a, b) => a && b && !twins.has(a) && twins.set(a, b).set(b, a);
  join(before.lines[0], after.lines[0]); // the module's header
  for (const line of after.computations.values()) join(before.computations.get(line.name), line);
  for (const line of after.computations.values()) if (!twins.has(line)) join(renamedFrom(line, before), line);
  const key = (line, parent) => `${parent?.row} ${line.name ?? line.text}`;
  const old = new Map(before.lines.map((line) => [key(line, line.parent), line]));
  for (const line of after.lines) {
    const parent = twins.get(line.parent);
    if (!twins.has(line) && (parent || !line.parent)) join(old.get(key(line, parent)), line);
  }
  return twins;
}

/** The computation that had most of this one's instructions. A pass such as the partitioner renames computations. */
function renamedFrom(computation, listing) {
  const homes = computation.body.map((line) => listing.instructions.get(line.name)?.parent).filter(Boolean);
  const median = homes.sort((a, b) => a.row - b.row)[homes.length >> 1];
  return 2 * homes.filter((home) => home === median).length > homes.length ? median : undefined;
}

/** The lines of two listings side by side, as pairs in which one side may be missing. */
function align(before, after, twins) {
  const matches = after.lines.filter((line) => twins.has(line)).map((line) => [twins.get(line).row, line.row]);
  const pairs = [];
  let [i, j] = [0, 0];
  for (const [left, right] of [...longestRising(matches), [before.lines.length, after.lines.length]]) {
    while (i < left || j < right) pairs.push([i < left && before.lines[i++], j < right && after.lines[j++]]);
    if (left < before.lines.length) pairs.push([before.lines[i++], after.lines[j++]]);
  }
  return pairs;
}

/** The longest subsequence of pairs whose first members rise, by patience sorting. */
function longestRising(pairs) {
  const piles = [];
  for (const pair of pairs) {
    let [low, high] = [0, piles.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (piles[middle].pair[0] < pair[0]) low = middle + 1;
      else high = middle;
    }
    piles[low] = { pair, previous: piles[low - 1] };
  }
  const found = [];
  for (let link = piles.at(-1); link; link = link.previous) found.push(link.pair);
  return found.reverse();
}

/** The ranges of `text` that `other` lacks. Where only `other` has something, the range is empty. */
function changedRanges(text, other) {
  const [a, b] = [text, other].map((x) => x.match(WORD) ?? []);
  const starts = [0];
  for (const word of a) starts.push(starts.at(-1) + word.length);
  // Among equally short edits, both sides of a pair must choose the same.
  const runs = text < other ? commonRuns(a, b) : commonRuns(b, a).map(([j, i, length]) => [i, j, length]);
  const ranges = [];
  let [x, y] = [0, 0];
  for (const [i, j, length] of [...runs.filter((run) => run[2]), [a.length, b.length, 0]]) {
    if (i > x || j > y) ranges.push([starts[x], starts[i]]);
    [x, y] = [i + length, j + length];
  }
  return ranges;
}

/** What two lists share, as runs of a start in each and a length, by Myers' algorithm. */
function commonRuns(a, b) {
  const extended = (i, j, previous) => {
    let length = 0;
    while (i + length < a.length && a[i + length] === b[j + length]) length++;
    return { run: [i, j, length], x: i + length, y: j + length, previous };
  };
  const prefix = extended(0, 0);
  for (let front = [prefix]; front.length <= MOST_EDITS; ) {
    const runs = [];
    let path = front.find(({ x, y }) => x === a.length && y === b.length);
    for (; path; path = path.previous) runs.unshift(path.run);
    if (runs.length) return runs;
    front = [...front, null].map((left, k) => {
      const above = front[k - 1];
      return above && !(left?.x > above.x) ? extended(above.x + 1, above.y, above) : extended(left.x, left.y + 1, left);
    });
  }
  let length = 0;
  while (prefix.x + length < Math.min(a.length, b.length) && a.at(-1 - length) === b.at(-1 - length)) length++;
  return [prefix.run, [a.length - length, b.length - length, length]];
}
