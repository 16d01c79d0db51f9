"""Parameters, the planner, the workspace, guards and limits."""
