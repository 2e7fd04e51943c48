"""The CPU back end. `launch` describes the work, `loops` splits it into strips, and `strips` does it."""
