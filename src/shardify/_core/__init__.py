"""What every layer uses: errors, units, options, atomic files. It imports nothing of ours."""
