"""The 504 incident, replayed behind real nginx. docs/incident.md has the method and the results."""
