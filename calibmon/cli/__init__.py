"""The command line. It imports everything else late, so that help and usage errors are instant."""
