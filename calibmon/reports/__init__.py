"""What was found -> figures, a page, a run description, terminal text and Evidently's report."""
