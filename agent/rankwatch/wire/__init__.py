"""What agents and the server say to each other. Times are ages, so that no clocks need agree."""
