"""Templates, styles and scripts of the dashboard."""
