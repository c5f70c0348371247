"""From the values on a command line to an op and its tensors, in CK's terms."""
