"""Reading a command line: its options, CK's positional arguments, and the files that it names."""
