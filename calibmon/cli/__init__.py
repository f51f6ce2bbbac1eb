"""The command line. It imports the workflows late, so that help and usage errors are instant."""
