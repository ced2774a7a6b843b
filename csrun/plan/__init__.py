"""Plain data and pure functions: regions, fabric placement, stage cuts, schedules."""
