"""One step's equations and initial weights. No loops, no derivatives."""
