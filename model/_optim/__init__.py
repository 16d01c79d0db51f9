"""Adam, LAMB and schedules."""
