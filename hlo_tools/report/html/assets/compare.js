// How two listings differ: which lines correspond, and which of their characters have changed.

const WORD = /\{[\d,]*\}|%?[\w.-]+|./gs; // a layout or a list of dimensions is one word
const MOST_EDITS = 400; // words in one line; beyond it, all from the first change to the last counts as changed

/** The line of another listing that has the same name, in a computation of the same name. */
function twin(line, listing) {
  if (line.row === 0) return listing.lines[0]; // the module's header
  const found = (line.body ? listing.computations : listing.instructions).get(line.name);
  return found?.parent?.name === line.parent?.name ? found : undefined;
}

/** The lines of two listings side by side, as pairs in which one side may be missing. Lines match by their names. */
function align(before, after) {
  const key = (line) => line.row && `${line.parent?.name} ${line.name ?? line.text}`;
  const rows = new Map(before.lines.map((line) => [key(line), line.row]));
  const matches = after.lines.map((line) => [rows.get(key(line)), line.row]).filter(([row]) => row !== undefined);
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
