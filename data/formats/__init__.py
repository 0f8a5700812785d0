"""Reads one file into its records, with a module for each format. Nothing here tokenises."""
