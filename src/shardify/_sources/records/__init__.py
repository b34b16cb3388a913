"""Inputs that are not cells: files, npz chunks, sessions, tars and iterables."""
