"""Printing blocks of text."""

import textwrap
from collections.abc import Iterable

from trialfleet.cli.terminal import show, show_table
from trialfleet.results.text import Block


def show_blocks(blocks: Iterable[Block]) -> None:
    """Each block follows an empty line, and is indented under its title."""
    for block in blocks:
        show(f"\n{block.title}" if block.title else "")
        show_table(block.rows, "  ")
        for text in block.paragraphs:
            show(
                textwrap.indent(textwrap.fill(text, 98, break_long_words=False, break_on_hyphens=False), "  ")
            )
