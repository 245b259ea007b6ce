"""The dashboard: routes gather, `figures` lay out, and templates only show."""
