"""Rewrite the generated tables of docs/passes.md from the registry: `python -m tools.list_passes`."""

import inspect
import re
from pathlib import Path

from hlo_tools import passes
from hlo_tools.passes.registry import Pass, Pipeline, all_passes, canonical, spellings
from hlo_tools.passes.rewriting import RULE_PASSES, Rule
from hlo_tools.report.passes import heading
from tools.pages import DOCS, filled, table
from tools.proofs.claims import audited_rules, claim

PAGE = DOCS / "passes.md"
_PURPOSES = {
    "simplify": "Simplifiers",
    "loops": "Loops and conditionals",
    "expand": "Expanders",
    "library": "Library calls",
    "fuse": "Fusion",
    "memory": "Memory",
    "spmd": "Sharding",
    "collectives": "Collectives",
    "pipelines": "Pipelines",
}


def _pass_row(entry: Pass | Pipeline) -> tuple[str, str]:
    notes = [" ".join(entry.help.split())]
    if isinstance(entry, Pipeline):
        notes.append(f"It runs {', '.join(f'`{spec}`' for spec in entry.specs)}.")
    notes += [f"Also named `{name}`." for name in spellings(entry) if name != canonical(entry.name)]
    name = entry.name if isinstance(entry, Pipeline) else heading(entry)
    return f"`{name}`{'' if entry.value_preserving else ' †'}", " ".join(notes)


def _folder_of(entry: Pass) -> str:
    function = RULE_PASSES[entry.name].rules[0].function if entry.name in RULE_PASSES else entry.function
    return Path(inspect.getfile(function)).relative_to(Path(passes.__file__).parent).parts[0]


def _passes() -> str:
    """A table for each folder of `passes`."""
    rows: dict[str, list[tuple[str, ...]]] = {purpose: [] for purpose in _PURPOSES}
    for entry in all_passes():
        folder = "pipelines" if isinstance(entry, Pipeline) else _folder_of(entry)
        rows.setdefault(folder, []).append(_pass_row(entry))
    sections = (f"### {_PURPOSES.get(key, key)}\n\n{table(['Pass', 'What it does'], rows[key])}" for key in rows)
    return "\n".join(sections)


def _rule_row(rule: Rule) -> tuple[str, ...]:
    summary = " ".join((inspect.getdoc(rule.function) or "").partition("\n\n")[0].split())
    pieces = summary.split("`")
    pieces[::2] = (re.sub(r"[*~<\[]", r"\\\g<0>", text) for text in pieces[::2])
    return f"`{rule.name}`", f"`{Path(inspect.getfile(rule.function)).name}`", "`".join(pieces), claim(rule)


def _rules() -> str:
    return table(["Rule", "File", "Rewrite", "Proved"], map(_rule_row, audited_rules().values()))


def page() -> str:
    """The page as it should be."""
    return filled(PAGE, {"passes": _passes(), "rules": _rules()})


if __name__ == "__main__":
    PAGE.write_text(page())
