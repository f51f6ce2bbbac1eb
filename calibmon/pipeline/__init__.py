"""Source -> scores -> measurement -> run, for a monitor, an evaluation or a single look."""
