"""Reads options, writes help and reports mistakes, for all subcommands."""
