"""The formats that are not cells: labelled files, npz chunks, sessions, tars and iterables.

The modules `files`, `npz`, `sessions` and `tars` each have a `Source` class and these functions:

- `recognises(path)` tells whether an input is of the format.
- `open_sources(path, options, bad)` checks an input, and returns its sources. It calls `bad` with
  each unreadable file and its error. The sources' fields are saved in the job, as JSON.
- `review(sources)`, if present, reports what concerns all the sources, once they are open.
"""
