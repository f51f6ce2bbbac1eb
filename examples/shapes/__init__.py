"""How training makes a network overconfident, what a temperature mends, and what it cannot."""
