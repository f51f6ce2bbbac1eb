"""Alarms that add up evidence across batches, within one budget of false alarms."""
