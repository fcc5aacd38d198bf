// A module's printed text, with the graph that its lines spell out. Any step of a pipeline can be read this way.

const STRING = String.raw`"(?:[^"\\]|\\.)*"`;
const NAME = String.raw`%[^\s,(){}"]+`;
const HEADING = new RegExp(String.raw`^(?:ENTRY )?(${NAME}) \(`);
const INSTRUCTION = new RegExp(String.raw`^(  (?:ROOT )?)(${NAME}) = (.*?) ([\w-]+)\(`);
const REFERENCE = new RegExp(`${STRING}|(${NAME})`, "g");
const METADATA = new RegExp(String.raw`, metadata=\{((?:${STRING}|[^"}])*)`);
const FIELD = new RegExp(String.raw`(\w+)=(${STRING}|[^\s}]*)`, "g");
const DEEPEST_STACK = 20;

class Listing {
  /** `runs` are pairs of a start and a length in the report's pool of lines. */
  constructor(pool, runs) {
    this.lines = [];
    this.instructions = new Map();
    this.computations = new Map();
    this.tables = new Map(); // the rows of FileNames, StackFrames and so on, under keys such as "FileNames 1"
    let parent = null;
    for (const [start, length] of runs) {
      for (let id = start; id < start + length; id++) {
        const line = { row: this.lines.length, text: pool[id] };
        this.lines.push(line);
        parent = this.#read(line, parent);
      }
    }
    for (const line of this.instructions.values()) this.#connect(line);
  }

  #read(line, parent) {
    let match;
    if (parent && (match = INSTRUCTION.exec(line.text))) {
      const [head, indent, name, shape, opcode] = match;
      Object.assign(line, { name: name.slice(1), head, indent, shape, opcode, operands: [], users: [], callees: [] });
      this.instructions.set(line.name, line);
      parent.body.push(line);
      if (indent.includes("ROOT")) parent.root = line;
    } else if ((match = HEADING.exec(line.text))) {
      parent = Object.assign(line, { name: match[1], body: [], callers: [] }); // its % tells it from an instruction
      this.computations.set(line.name, line);
      if (line.text.startsWith("ENTRY")) this.entry = line;
    } else if (!parent && (match = /^(\d+) (.*)/.exec(line.text))) {
      this.tables.set(`${this.table} ${match[1]}`, match[2]);
    } else if (!parent) {
      this.table = line.text;
    }
    line.parent = parent;
    return parent;
  }

  #connect(line) {
    const rest = line.text.slice(line.head.length);
    for (const match of rest.matchAll(REFERENCE)) {
      const target = match[1] && this.resolve(rest, match);
      if (target?.body) {
        line.callees.push(target);
        target.callers.push(line);
      } else if (target && match.index < rest.indexOf(")")) {
        line.operands.push(target);
        if (target.users.at(-1) !== line) target.users.push(line);
      }
    }
  }

  /** What a %name in the text after an opcode refers to. A computation may have the name of an instruction. */
  resolve(rest, { 0: name, index }) {
    const isInstruction = index < rest.indexOf(")") || /control-predecessors=\{[^}]*$/.test(rest.slice(0, index));
    return isInstruction ? this.instructions.get(name.slice(1)) : this.computations.get(name);
  }

  /** The line of a name, with or without its %, or of a number such as `:12`. */
  find(name = "") {
    if (name.startsWith(":")) return this.lines[name.slice(1) - 1];
    const bare = name.replace(/^%/, "");
    return this.computations.get(name) ?? this.instructions.get(bare) ?? this.computations.get(`%${bare}`);
  }

  /** The source lines that made an instruction, innermost first. A fusion with none has those of its body. */
  callStack(line) {
    const stack = [];
    for (let id = metadata(line, "stack_frame_id"); stack.length < DEEPEST_STACK; ) {
      const frame = this.tables.get(`StackFrames ${id}`);
      const at = this.tables.get(`FileLocations ${field(frame, "file_location_id")}`);
      if (!at) break;
      const name = (table, key) => unquote(this.tables.get(`${table} ${field(at, key)}`) ?? '"?"');
      const place = `${name("FileNames", "file_name_id")}:${field(at, "line")}`;
      stack.push(`${place} in ${name("FunctionNames", "function_name_id")}`);
      const parent = field(frame, "parent_frame_id") - 1; // text writes it one higher
      if (parent === +id) break;
      id = parent;
    }
    if (stack.length) return stack;
    const file = metadata(line, "source_file");
    if (file) return [`${file}:${metadata(line, "source_line") ?? 0}`];
    const inner = line.opcode === "fusion" && line.callees[0]?.body.findLast((x) => METADATA.test(x.text));
    return inner ? this.callStack(inner) : [];
  }
}

/** What `Listing.find` finds a line by. */
const lineId = (line) => line.name ?? `:${line.row + 1}`;
const metadataText = (line) => METADATA.exec(line.text)?.[1];
const metadata = (line, key) => field(metadataText(line), key);

/** The value of `key=value` in a list of such. */
function field(text, key) {
  const value = [...(text ?? "").matchAll(FIELD)].find((match) => match[1] === key)?.[2];
  return value?.startsWith('"') ? unquote(value) : value;
}

/** The content of a string, whose octal escapes are bytes of UTF-8. Those of control characters stay as written. */
function unquote(text) {
  const decode = (run) => new TextDecoder().decode(Uint8Array.from(run.slice(1).split("\\"), (x) => parseInt(x, 8)));
  return text.slice(1, -1).replace(/\\(["'\\])|(?:\\[23][0-7]{2})+/g, (run, character) => character ?? decode(run));
}
