"""`python -m shardify`."""

from shardify._cli.main import main

main()
