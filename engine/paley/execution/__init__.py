"""Running a planned step on a model, and the memory plan and warm-up that prepare for it."""
