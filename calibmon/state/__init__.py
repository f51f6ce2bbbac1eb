"""What a monitor remembers, as the code holds it. store/schema.py says how it is stored."""
