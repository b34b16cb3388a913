"""Cells: one source over AnnData and 10x files of every layout."""
