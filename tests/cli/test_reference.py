from dataclasses import fields

from builders import ROOT

from shardify._core.options import flag_of
from shardify._write.options import Options


def reference():
    """Build the tables that end docs/converting.md, from the options' declarations."""
    sections = []
    for _, group in Options.groups():
        lines = [f"### {group.__doc__}", "", "| Option | Meaning |", "| --- | --- |"]
        for option in fields(group):
            metadata = option.metadata
            usage = f"{flag_of(option.name)} {metadata['metavar']}".strip().replace("|", "\\|")
            lines.append(f"| `{usage}`{' …' * metadata['many']} | {metadata['help']} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


def test_the_manual_lists_every_option_as_it_is_declared():
    page = (ROOT / "docs/converting.md").read_text("utf-8")
    assert page[page.index("### Inputs") :] == reference()
