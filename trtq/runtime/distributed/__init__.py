"""One process for each GPU of a split bundle. Rank 0 schedules, and the others are its workers."""
