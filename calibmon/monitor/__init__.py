"""A monitor: `api` is its public face, and each other module is one thing that it does."""
