"""Print the requirements of `pyproject.toml`, one to a line, for `pip install --requirement`.

Usage: python tools/requirements.py [--oldest] [EXTRA ...]
"""

import argparse
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]


def of_extra(extra: str) -> Iterator[str]:
    """The requirements of an extra, with those of the extras that it includes."""
    for requirement in PROJECT["optional-dependencies"][extra]:
        if included := re.fullmatch(rf"{PROJECT['name']}\[(.*)\]", requirement):
            for other in included[1].split(","):
                yield from of_extra(other)
        else:
            yield requirement


def at_floor(requirement: str) -> str:
    """`numpy>=2.0,<3` becomes `numpy==2.0,<3`. A marker, after the semicolon, stays as it is."""
    versions, semicolon, marker = requirement.partition(";")
    return versions.replace(">=", "==") + semicolon + marker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", metavar="EXTRA")
    parser.add_argument("--oldest", action="store_true", help="pin each requirement that has a floor to it")
    arguments = parser.parse_args()
    requirements = [*PROJECT["dependencies"], *(each for extra in arguments.extras for each in of_extra(extra))]
    for requirement in dict.fromkeys(requirements):
        print(at_floor(requirement) if arguments.oldest else requirement)


if __name__ == "__main__":
    main()
