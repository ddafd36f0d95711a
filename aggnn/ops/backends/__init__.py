"""The backend interface, its implementations, their registry and their selection."""
