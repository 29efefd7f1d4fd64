"""Writes docs/reference.md from the settings classes. `make docs` runs it."""

import typing

from phalanx.core.parts import Part
from phalanx.core.settings import Settings
from phalanx.experiment.catalogue import FAMILIES, keys_of, summary_of
from phalanx.experiment.schema import Experiment


def cell(text):
    return text.replace("|", "\\|")


def key_table(keys):
    rows = [
        f"| `{k.key}` | {f'`{k.default}`' if k.default else ''} | {cell(k.meaning)} |" for k in keys
    ]
    return ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def plain_tables():
    for field in Experiment.model_fields.values():
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Settings) and not issubclass(kind, Part):
                yield kind


def family_section(family):
    shared = keys_of(family)
    lines = [f"## `[{family.section}]`", "", *key_table(shared)]
    lines += ["| `name` | What it is | Further keys |", "|---|---|---|"]
    further = {}
    for name, member in family.members().items():
        own = [key for key in keys_of(member) if key not in shared]
        listed = ", ".join(f"`{key.assignment}`" for key in own)
        lines.append(f"| `{name}` | {cell(summary_of(member))} | {listed} |")
        for key in own:
            further.setdefault((key.key, key.meaning), []).append(name)
    if further:
        lines += ["", "| Further key | Of | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{key}` | {', '.join(names)} | {cell(meaning)} |"
            for (key, meaning), names in sorted(further.items())
        ]
    return [*lines, ""]


def reference():
    lines = [
        "# Reference",
        "",
        "Every key of an experiment file. `make docs` generates this page from the source.",
        "",
        "## Top level",
        "",
        *key_table(keys_of(Experiment)),
    ]
    for table in plain_tables():
        lines += [f"## `[{table.section}]`", "", *key_table(keys_of(table))]
    for family in FAMILIES.values():
        lines += family_section(family)
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference(), end="")
