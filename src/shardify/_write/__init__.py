"""Converting: from sources to a published shard set.

`shardify.convert` takes these steps in order. The job-array commands take them one at a time.

1. Plan. `preflight` checks the command and finds the sources, and `planning` cuts the work into
   tasks and saves them as a `job`. A dry run stops after `preflight`.
2. Prepare. Sources that cannot be read by row, such as CSC matrices, write scratch files.
3. Encode. `passes.encode` reads every sample once, and writes it to the spill.
4. Lay out. `layout` decides which sample goes where in which tar, and writes the tables.
5. Write. `passes.write` reads the samples back from the spill, and writes the tars.
6. Publish. `output_folder` moves the new files into place, and replaces the manifest.

`conversion` drives steps 2 to 6.
"""
