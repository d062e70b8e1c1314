"""The command line: files, flags, reports and plots."""
