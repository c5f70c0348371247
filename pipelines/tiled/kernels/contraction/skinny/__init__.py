"""The main loop for few rows, whose time goes on reading B. Its schedules have copy="none"."""
