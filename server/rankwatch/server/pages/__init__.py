"""The dashboard: views gather, the other modules lay out, and templates only show."""
